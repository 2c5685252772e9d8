CREATE TABLE bulk (id bigint, body text);
