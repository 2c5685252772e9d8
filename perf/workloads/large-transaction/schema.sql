CREATE TABLE bulk (id bigint PRIMARY KEY, amount integer, body text);
