-- case: TRUNCATE keeps its place
BEGIN;
INSERT INTO t VALUES (1, 'x'); TRUNCATE t; INSERT INTO t VALUES (2, 'y'); TRUNCATE t;
SAVEPOINT s; INSERT INTO t VALUES (3, 'no'); TRUNCATE t; ROLLBACK TO s;
INSERT INTO t VALUES (4, public.long());
COMMIT;
-- > insert t 1,x | truncate t | insert t 2,y | truncate t | insert t 4,<32000 bytes>

-- case: TRUNCATE cascades
CREATE TABLE child (id int REFERENCES t);
INSERT INTO t VALUES (1, 'a'); INSERT INTO child VALUES (1);
TRUNCATE t CASCADE;
-- > schema child id | insert t 1,a | insert child 1 | truncate t | truncate child

-- case: TRUNCATE reaches partitions
CREATE TABLE p (id int) PARTITION BY LIST (id);
CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE p2 PARTITION OF p DEFAULT;
INSERT INTO p VALUES (1), (2); TRUNCATE p; INSERT INTO p VALUES (3);
-- > schema p1 id | schema p2 id | insert p1 1 | insert p2 2 | truncate p1 | truncate p2 | insert p2 3

-- case: moving rows to a new file emits nothing
INSERT INTO t VALUES (1, public.long());
VACUUM FULL t; CLUSTER t USING t_pkey; ALTER TABLE t SET TABLESPACE spare; REINDEX TABLE t;
BEGIN; INSERT INTO t VALUES (2, 'b'); CLUSTER t; ALTER TABLE t SET TABLESPACE pg_default;
INSERT INTO t VALUES (3, public.long()); COMMIT;
-- > insert t 1,<32000 bytes> | insert t 2,b | insert t 3,<32000 bytes>

-- case: moving a materialized view emits nothing
INSERT INTO t VALUES (1, 'a');
CREATE MATERIALIZED VIEW m AS TABLE t WITH NO DATA; REFRESH MATERIALIZED VIEW m;
VACUUM FULL m; ALTER MATERIALIZED VIEW m SET TABLESPACE spare;
-- > insert t 1,a | schema m id,v | truncate m | load m 1,a

-- case: a move in a savepoint that has no xid yet emits nothing
INSERT INTO t VALUES (1, 'a');
CREATE MATERIALIZED VIEW m AS SELECT 1 AS n WITH NO DATA; REFRESH MATERIALIZED VIEW m;
BEGIN; ALTER MATERIALIZED VIEW m SET TABLESPACE spare; INSERT INTO t VALUES (2, 'b');
SAVEPOINT s; ALTER MATERIALIZED VIEW m SET TABLESPACE pg_default; COMMIT;
BEGIN; DELETE FROM t WHERE id = 2;
ALTER TABLE t SET UNLOGGED; ALTER TABLE t SET LOGGED; ALTER TABLE t ALTER id TYPE bigint;
SAVEPOINT s; ALTER TABLE t SET TABLESPACE spare; COMMIT;
-- > insert t 1,a | schema m n | truncate m | load m 1 | insert t 2,b | delete t old 2
-- > drop t | schema t id,v | truncate t | load t 1,a | schema t id,v | truncate t | load t 1,a

-- case: a rewrite gives the new values
CREATE TABLE r (id int PRIMARY KEY, n int NOT NULL); INSERT INTO r VALUES (1, 5);
ALTER TABLE r ALTER n TYPE bigint USING n * 10000000000;
ALTER TABLE r ALTER n DROP NOT NULL; INSERT INTO r VALUES (2, NULL);
ALTER TABLE r ADD s serial;
-- > schema r id,n | insert r 1,5 | schema r id,n | truncate r | load r 1,50000000000
-- > schema r id,n | insert r 2,null | schema r id,n,s | truncate r | load r 1,50000000000,1
-- > load r 2,null,2

-- case: a rewrite that keeps the shape gives the new values, twice in a transaction
INSERT INTO t VALUES (1, 'a');
BEGIN;
ALTER TABLE t ALTER v TYPE text USING v || 'b'; ALTER TABLE t ALTER v TYPE text USING v || 'c';
SAVEPOINT s; ALTER TABLE t ALTER v TYPE text USING 'no'; ROLLBACK TO s;
COMMIT;
-- > insert t 1,a | truncate t | load t 1,ab | truncate t | load t 1,abc

-- case: a rewrite carries out-of-line values
INSERT INTO t VALUES (1, public.long()), (2, public.long());
ALTER TABLE t ALTER id TYPE bigint;
-- > insert t 1,<32000 bytes> | insert t 2,<32000 bytes> | schema t id,v | truncate t
-- > load t 1,<32000 bytes> | load t 2,<32000 bytes>

-- case: an empty table is rewritten
ALTER TABLE t ALTER v TYPE int USING 0; INSERT INTO t VALUES (1, 1);
-- > schema t id,v | truncate t | insert t 1,1

-- case: partitions are rewritten
CREATE TABLE p (id int, n int) PARTITION BY LIST (id);
CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE p2 PARTITION OF p DEFAULT;
INSERT INTO p VALUES (1, 1), (2, 2);
ALTER TABLE p ALTER n TYPE text USING 'n' || n;
-- > schema p1 id,n | schema p2 id,n | insert p1 1,1 | insert p2 2,2
-- > schema p1 id,n | truncate p1 | load p1 1,n1 | schema p2 id,n | truncate p2 | load p2 2,n2

-- case: a materialized view is refreshed
CREATE MATERIALIZED VIEW m AS TABLE t WITH NO DATA;
INSERT INTO t VALUES (1, public.long()); REFRESH MATERIALIZED VIEW m;
REFRESH MATERIALIZED VIEW m WITH NO DATA; REFRESH MATERIALIZED VIEW m;
DELETE FROM t; REFRESH MATERIALIZED VIEW m;
-- > schema m id,v | insert t 1,<32000 bytes> | truncate m | load m 1,<32000 bytes>
-- > truncate m | truncate m | load m 1,<32000 bytes> | delete t old 1 | truncate m

-- case: a materialized view is refreshed to rows and to none in one transaction
CREATE MATERIALIZED VIEW m AS TABLE t WITH NO DATA;
BEGIN;
INSERT INTO t VALUES (1, 'a'); REFRESH MATERIALIZED VIEW m; REFRESH MATERIALIZED VIEW m WITH NO DATA;
COMMIT;
-- > schema m id,v | insert t 1,a | truncate m | load m 1,a | truncate m

-- case: a materialized view is refreshed to no rows and moved in one transaction
INSERT INTO t VALUES (1, 'a');
CREATE MATERIALIZED VIEW m AS TABLE t WITH NO DATA; REFRESH MATERIALIZED VIEW m;
BEGIN;
DELETE FROM t; REFRESH MATERIALIZED VIEW m; ALTER MATERIALIZED VIEW m SET TABLESPACE spare;
COMMIT;
-- > insert t 1,a | schema m id,v | truncate m | load m 1,a | delete t old 1 | truncate m

-- case: a materialized view is refreshed concurrently
INSERT INTO t VALUES (1, 'a');
CREATE MATERIALIZED VIEW m AS TABLE t WITH NO DATA; REFRESH MATERIALIZED VIEW m; CREATE UNIQUE INDEX ON m (id);
INSERT INTO t VALUES (2, 'b'); REFRESH MATERIALIZED VIEW CONCURRENTLY m;
-- > insert t 1,a | schema m id,v | truncate m | load m 1,a | insert t 2,b | insert m 2,b

-- case: a table leaves the log and comes back
INSERT INTO t VALUES (1, 'a');
ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (2, public.long()); ALTER TABLE t SET LOGGED;
INSERT INTO t VALUES (3, 'c');
-- > insert t 1,a | drop t | schema t id,v | truncate t | load t 1,a | load t 2,<32000 bytes>
-- > insert t 3,c

-- case: a table leaves the log and comes back in one transaction
INSERT INTO t VALUES (1, 'a');
BEGIN; ALTER TABLE t SET UNLOGGED; UPDATE t SET v = 'b'; ALTER TABLE t SET LOGGED; COMMIT;
-- > insert t 1,a | drop t | schema t id,v | truncate t | load t 1,b

-- case: a table is emptied while it is out of the log, in one transaction
INSERT INTO t VALUES (1, 'a');
BEGIN; ALTER TABLE t SET UNLOGGED; DELETE FROM t; ALTER TABLE t SET LOGGED; COMMIT;
-- > insert t 1,a | truncate t

-- case: a table is born unlogged
CREATE UNLOGGED TABLE u (id int); INSERT INTO u VALUES (1); TRUNCATE u; INSERT INTO u VALUES (2);
ALTER TABLE u SET LOGGED;
CREATE UNLOGGED TABLE e (id int); ALTER TABLE e SET LOGGED; INSERT INTO e VALUES (3);
-- > schema u id | truncate u | load u 2 | schema e id | insert e 3

-- case: a table is made, filled and rewritten in one transaction
BEGIN;
CREATE TABLE c AS SELECT 1 AS n; ALTER TABLE c ALTER n TYPE text USING 'n' || n;
COMMIT;
-- > schema c n | insert c 1 | schema c n | truncate c | load c n1

-- case: a table is made logged after another table's rows
CREATE UNLOGGED TABLE u (id int); INSERT INTO u VALUES (1);
BEGIN; INSERT INTO t VALUES (1, 'a'); ALTER TABLE u SET LOGGED; COMMIT;
-- > insert t 1,a | schema u id | truncate u | load u 1

-- case: a rewritten table is clustered before the commit
INSERT INTO t VALUES (1, public.long());
BEGIN; ALTER TABLE t ALTER id TYPE bigint; CLUSTER t USING t_pkey; COMMIT;
-- > insert t 1,<32000 bytes> | schema t id,v | truncate t | load t 1,<32000 bytes>

-- case: moving an empty table emits nothing
VACUUM FULL t; CLUSTER t USING t_pkey; ALTER TABLE t SET TABLESPACE spare;

-- case: a table is logged for a part of one transaction
CREATE UNLOGGED TABLE u (id int); INSERT INTO u VALUES (1);
BEGIN; ALTER TABLE u SET LOGGED; ALTER TABLE u SET UNLOGGED; COMMIT;
BEGIN; ALTER TABLE u SET LOGGED; ALTER TABLE u SET UNLOGGED; DELETE FROM u; ALTER TABLE u SET LOGGED; COMMIT;
-- > schema u id | truncate u | load u 1 | drop u | schema u id | truncate u | load u 1 | truncate u
