CREATE TABLE altered (id bigserial PRIMARY KEY, note varchar(10));
CREATE SEQUENCE widths START 11;
