-- case: a column and a table are renamed
ALTER TABLE t RENAME v TO "we""ird `v`";
INSERT INTO t VALUES (1, 'a');
ALTER TABLE t RENAME TO "T 2";
INSERT INTO "T 2" VALUES (2, 'b');
-- > schema t id,we"ird `v` | insert t 1,a | schema T 2 id,we"ird `v` | insert T 2 2,b

-- case: a schema is renamed, between rows too
SELECT current_schema AS home \gset
ALTER SCHEMA :home RENAME TO first;
BEGIN;
INSERT INTO first.t VALUES (1, 'a');
ALTER SCHEMA first RENAME TO second;
INSERT INTO second.t VALUES (2, 'b');
COMMIT;
-- > schema first.t id,v | insert first.t 1,a | schema second.t id,v | insert second.t 2,b

-- case: a table moves to a new schema
BEGIN; CREATE SCHEMA away; ALTER TABLE t SET SCHEMA away; INSERT INTO away.t VALUES (1, 'a'); COMMIT;
-- > schema away.t id,v | insert away.t 1,a

-- case: a new table takes an old one's name
BEGIN; ALTER TABLE t RENAME TO t_old; CREATE TABLE t (id int PRIMARY KEY, z int); COMMIT;
INSERT INTO t_old VALUES (3, 'c'); INSERT INTO t VALUES (4, 4);
-- > schema t_old id,v | schema t id,z | insert t_old 3,c | insert t 4,4

-- case: two tables swap names
CREATE TABLE u (n int);
BEGIN;
ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u;
INSERT INTO t VALUES (1); INSERT INTO u VALUES (2, 'b');
COMMIT;
-- > schema u n | schema u id,v | schema t n | insert t 1 | insert u 2,b

-- case: two columns swap names
BEGIN;
INSERT INTO t VALUES (1, 'a');
ALTER TABLE t RENAME id TO x; ALTER TABLE t RENAME v TO id; ALTER TABLE t RENAME x TO v;
UPDATE t SET id = 'b';
COMMIT;
-- > insert t 1,a | schema t v,id | update t 1,b

-- case: each row has the label that it was written under
-- reloads of u: 2
CREATE TYPE mood AS ENUM ('a'); CREATE TABLE u (m mood[]);
BEGIN;
INSERT INTO u VALUES ('{a}'); ALTER TYPE mood RENAME VALUE 'a' TO 'b'; INSERT INTO u VALUES ('{b}');
SAVEPOINT s; ALTER TYPE mood RENAME VALUE 'b' TO 'no'; INSERT INTO u VALUES ('{no}'); ROLLBACK TO s;
INSERT INTO u VALUES ('{b}'); TRUNCATE u;
COMMIT;
ALTER TYPE mood RENAME VALUE 'b' TO 'c';
INSERT INTO u VALUES ('{c}');
ALTER TYPE mood RENAME TO temper;
-- > schema u m | insert u {a} | insert u {b} | insert u {b} | truncate u | insert u {c} | schema u m

-- case: a partition's root is renamed
CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT;
ALTER TABLE p RENAME TO q;
-- > schema p1 id | schema p1 id
