-- case: a table is made and filled
BEGIN; CREATE TABLE c (id int PRIMARY KEY, v text); INSERT INTO c VALUES (1, public.long()); COMMIT;
-- > schema c id,v | insert c 1,<32000 bytes>

-- case: columns are added between rows
BEGIN;
INSERT INTO t VALUES (1, 'a');
ALTER TABLE t ADD w int; INSERT INTO t VALUES (2, 'b', 2);
ALTER TABLE t ADD x int DEFAULT 7; INSERT INTO t VALUES (3, 'c', 3, 3);
COMMIT;
-- > insert t 1,a | schema t id,v,w,x | insert t 2,b,2,7 | insert t 3,c,3,3

-- case: a column is dropped before the rows, and a table renamed
BEGIN; ALTER TABLE t DROP v; ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (1); COMMIT;
-- > schema u id | insert u 1

-- case: a table is emptied and filled
BEGIN; INSERT INTO t VALUES (1, 'a'); TRUNCATE t; INSERT INTO t VALUES (2, 'b'); COMMIT;
-- > insert t 1,a | truncate t | insert t 2,b

-- case: a table is rewritten
INSERT INTO t VALUES (1, public.long());
BEGIN; ALTER TABLE t ALTER id TYPE text USING 'n' || id; INSERT INTO t VALUES ('two', 'b'); COMMIT;
-- > insert t 1,<32000 bytes> | schema t id,v | truncate t | load t n1,<32000 bytes> | insert t two,b

-- case: a table is clustered
INSERT INTO t VALUES (1, public.long());
VACUUM FULL t;
BEGIN; CLUSTER t USING t_pkey; INSERT INTO t VALUES (2, 'b'); COMMIT;
-- > insert t 1,<32000 bytes> | insert t 2,b

-- case: a materialized view is refreshed
CREATE MATERIALIZED VIEW m AS TABLE t WITH NO DATA;
INSERT INTO t VALUES (1, 'a'); REFRESH MATERIALIZED VIEW m;
-- > schema m id,v | insert t 1,a | truncate m | load m 1,a

-- case: a table leaves the log and comes back
ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (1, 'a'); ALTER TABLE t SET LOGGED;
-- > drop t | schema t id,v | truncate t | load t 1,a

-- case: a change is rolled back
BEGIN;
ALTER TABLE t ADD a int; SAVEPOINT s; ALTER TABLE t DROP v; INSERT INTO t VALUES (1, 1); ROLLBACK TO s;
INSERT INTO t VALUES (2, 'b', 2);
COMMIT;
-- > schema t id,v,a | insert t 2,b,2

-- case: rows change under a key that lasts
BEGIN;
CREATE TABLE c (id int PRIMARY KEY); INSERT INTO c VALUES (1); UPDATE c SET id = 2; CREATE INDEX ON c (id);
ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v); INSERT INTO t VALUES (1, 'a'); DELETE FROM t;
COMMIT;
-- > schema c id | insert c 1 | update c 2 old 1 | schema t id,v | insert t 1,a | delete t old a

-- case: partitions are rewritten
CREATE TABLE p (id int, n int) PARTITION BY LIST (id);
CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE p2 PARTITION OF p DEFAULT;
INSERT INTO p VALUES (1, 1), (2, 2);
ALTER TABLE p ALTER n TYPE text USING 'n' || n;
-- > schema p1 id,n | schema p2 id,n | insert p1 1,1 | insert p2 2,2
-- > schema p1 id,n | truncate p1 | load p1 1,n1 | schema p2 id,n | truncate p2 | load p2 2,n2

-- case: a table is made and filled in a savepoint after an aborted twin
BEGIN;
SAVEPOINT s; CREATE TABLE c (no text); INSERT INTO c VALUES ('no'); ROLLBACK TO s;
CREATE TABLE c AS SELECT 1 AS n;
COMMIT;
-- > schema c n | insert c 1

-- case: another table changes after the last row
CREATE TABLE u (id int);
BEGIN; ALTER TABLE t ADD w int; INSERT INTO t VALUES (1, 'a', 1); ALTER TABLE u ADD n int; COMMIT;
INSERT INTO u VALUES (2, 2);
-- > schema u id | schema t id,v,w | insert t 1,a,1 | schema u id,n | insert u 2,2
