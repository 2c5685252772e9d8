-- case: added
-- then
ALTER TABLE t ADD n int DEFAULT 1, ADD j jsonb DEFAULT '{"k": [1]}', ADD a int[] DEFAULT '{1,NULL}', ADD e text;
ALTER TABLE t ALTER n SET DEFAULT 2;
INSERT INTO t (id) VALUES (3); INSERT INTO t VALUES (4, NULL, NULL, NULL, '{}');
-- then
ALTER TABLE t DROP n, ADD n text DEFAULT 'again';
UPDATE t SET v = 'c' WHERE id = 1;
-- then
ALTER TABLE t ADD r float8 DEFAULT random(); INSERT INTO t (id, a) VALUES (5, '{5}');

-- case: columns_renamed
ALTER TABLE t ADD w text DEFAULT 'w';
-- then
BEGIN; ALTER TABLE t RENAME v TO x; ALTER TABLE t RENAME w TO v; ALTER TABLE t RENAME x TO w; COMMIT;
INSERT INTO t VALUES (3, 'was v', 'was w');
-- then
ALTER TABLE t RENAME id TO key; UPDATE t SET key = 4 WHERE key = 1;

-- case: nulls
ALTER TABLE t ALTER v SET NOT NULL;
-- then
ALTER TABLE t ALTER v DROP NOT NULL; INSERT INTO t VALUES (3, NULL);
-- then
UPDATE t SET v = 'c' WHERE id = 3; ALTER TABLE t ALTER v SET NOT NULL; DELETE FROM t WHERE id = 1;

-- case: retyped
CREATE TABLE d (id int PRIMARY KEY, n numeric(5, 2)); INSERT INTO d VALUES (1, -123.45);
-- then
ALTER TABLE t ALTER id TYPE bigint USING id * 10000000000; INSERT INTO t VALUES (1, 'new');
ALTER TABLE d ALTER n TYPE numeric(30, 2); INSERT INTO d VALUES (2, 1e27);
-- then
BEGIN; DELETE FROM t WHERE id = 1; ALTER TABLE t ALTER v TYPE int USING ascii(v); UPDATE t SET v = v + 1; COMMIT;
ALTER TABLE d ALTER n TYPE numeric; INSERT INTO d VALUES (3, 0.001);

-- case: rekeyed
-- then
ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v); INSERT INTO t VALUES (1, 'c');
-- then
ALTER TABLE t DROP v; INSERT INTO t VALUES (1);

-- case: swapped
CREATE TABLE u (n int PRIMARY KEY); INSERT INTO u VALUES (7);
-- then
BEGIN; ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u; COMMIT;
INSERT INTO t VALUES (8); INSERT INTO u VALUES (3, 'c');
-- then
BEGIN; CREATE TABLE fresh AS SELECT 1 AS z; DROP TABLE t; ALTER TABLE fresh RENAME TO t; COMMIT;
-- then
ALTER SCHEMA swapped RENAME TO "other schema"; INSERT INTO "other schema".t VALUES (2);
ALTER TABLE "other schema".u SET SCHEMA public; DELETE FROM u WHERE id = 1;

-- case: truncated
-- then
BEGIN; INSERT INTO t VALUES (3, 'x'); TRUNCATE t; INSERT INTO t VALUES (1, 'y'); COMMIT;
-- then
INSERT INTO t VALUES (4, 'x'); TRUNCATE t;
-- then
INSERT INTO t VALUES (4, 'x'); VACUUM FULL t; UPDATE t SET v = 'y';

-- case: dropped
-- then
INSERT INTO t VALUES (3, 'last'); DROP TABLE t;
-- then
CREATE TABLE t (other text); INSERT INTO t VALUES ('new');

-- case: unlogged
-- then
ALTER TABLE t SET UNLOGGED; DELETE FROM t WHERE id = 1;
-- then
ALTER TABLE t SET LOGGED; INSERT INTO t VALUES (3, 'c');
-- then
BEGIN; ALTER TABLE t SET UNLOGGED; UPDATE t SET v = 'd'; ALTER TABLE t SET LOGGED; COMMIT;

-- case: inexact
CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE t ADD d date DEFAULT '2020-01-01', ADD m mood DEFAULT 'ok';
-- then
INSERT INTO t VALUES (3, 'c', 'infinity');
-- then
ALTER TABLE t RENAME d TO day; INSERT INTO t VALUES (4, 'd');
-- then
-- reloads of t: 1
ALTER TYPE mood RENAME VALUE 'ok' TO 'fine';
