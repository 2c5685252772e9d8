CREATE EXTENSION hstore;
CREATE TABLE labelled (id bigserial PRIMARY KEY, labels hstore);
