-- case: one_position
-- then
COPY t FROM STDIN;
3	c
4	d
5	e
\.
BEGIN; DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (3, 'again'); UPDATE t SET v = v || '!'; DELETE FROM t WHERE id = 4; COMMIT;
-- then
INSERT INTO t VALUES (4, 'back'), (5, 'x') ON CONFLICT (id) DO UPDATE SET v = 'upserted';

-- case: moved
-- then
BEGIN; UPDATE t SET id = 3 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2; UPDATE t SET id = 2 WHERE id = 3; COMMIT;
-- then
ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET id = id + 10; UPDATE t SET v = 'same key'; DELETE FROM t WHERE id = 11;

-- case: untouched
CREATE TABLE doc (id int, part text, n int, body text, list text[], PRIMARY KEY (part, id));
INSERT INTO doc SELECT g, 'p', 0, big(g), ARRAY[big(-g), NULL] FROM generate_series(1, 200) g;
-- then
UPDATE doc SET n = 1;
-- then
BEGIN;
UPDATE doc SET id = -id; UPDATE doc SET n = 2; UPDATE doc SET id = 1 - id;
UPDATE doc SET body = big(0) WHERE id < 10; UPDATE doc SET part = 'q' WHERE id < 20;
INSERT INTO doc VALUES (1, 'p', 0, big(1000), '{}'); UPDATE doc SET n = 3 WHERE id < 5;
COMMIT;
-- then
ALTER TABLE doc RENAME body TO text; ALTER TABLE doc ADD extra int; UPDATE doc SET extra = 1 WHERE id < 50;

-- case: large_key
CREATE TABLE doc (key text PRIMARY KEY, n int, body text); ALTER TABLE doc ALTER key SET STORAGE EXTERNAL;
INSERT INTO doc VALUES (left(big(1), 2400), 0, big(2)), (left(big(3), 2400), 0, big(4));
-- then
UPDATE doc SET n = 1;
-- then
DELETE FROM doc WHERE body = big(2); UPDATE doc SET key = 'short';

-- case: typed_key
CREATE TABLE doc (u uuid, d date, at timestamptz, n numeric(40, 2), b bool, a int[], f float8, body text, x int,
    PRIMARY KEY (u, d, at, n, b, a, f));
INSERT INTO doc VALUES (gen_random_uuid(), '1950-01-01', now(), -1.5, true, '{1,NULL}', 0.1, big(1));
-- then
UPDATE doc SET x = 1;
-- then
UPDATE doc SET b = false;
-- then
-- reloads of doc: 1
UPDATE doc SET d = 'infinity';

-- case: odd
CREATE TABLE "a`b\'; DROP --é{x:y}" ("k`\" int PRIMARY KEY, "se lect" text, "a.x" int[], "a.y" int[], "NULL" text, "_part" int, "t.size0" int);
INSERT INTO "a`b\'; DROP --é{x:y}" VALUES (1, big(1), '{1}', '{1,2}', 'x');
CREATE TABLE "таблица с очень длинным названием" (id int PRIMARY KEY);
-- then
UPDATE "a`b\'; DROP --é{x:y}" SET "k`\" = 2;
ALTER TABLE t RENAME v TO "new
line"; ALTER TABLE t ADD "a.b" int[] DEFAULT '{1}', ADD "a.c" int[] DEFAULT '{}', ADD a int; INSERT INTO t VALUES (3);
-- then
-- reloads of ../': 1
ALTER TABLE "a`b\'; DROP --é{x:y}" RENAME "se lect" TO "%s ?"; ALTER TABLE "a`b\'; DROP --é{x:y}" RENAME TO "../'";
DROP TABLE "таблица с очень длинным названием"; ALTER TABLE t DROP a;
-- then
ALTER TABLE t RENAME "a.b" TO b; ALTER TABLE t DROP "a.c";
