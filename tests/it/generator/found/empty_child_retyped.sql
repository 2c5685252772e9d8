/* 0 */ CREATE TABLE t1 (id int PRIMARY KEY, c0 numeric, body text);
/* 0 */ CREATE TABLE heir (own int, PRIMARY KEY (id)) INHERITS (t1);
/* 0 */ COPY t1 (id) FROM PROGRAM 'seq 58 64';
/* 1 */ ALTER TABLE t1 ALTER id TYPE int8;
-- commit all, stop walpump, catch up, compare
