-- case: a column is added, dropped and retyped between the rows of one transaction
BEGIN;
INSERT INTO t VALUES (1, 'a');
ALTER TABLE t ADD w int;
INSERT INTO t VALUES (2, 'b', 2);
ALTER TABLE t DROP v;
INSERT INTO t VALUES (3, 3);
ALTER TABLE t ALTER w TYPE text USING 'n' || w;
INSERT INTO t VALUES (4, 'four');
COMMIT;
-- > insert t 1,a | schema t id,v,w | insert t 2,b,2 | schema t id,w | insert t 3,3
-- > schema t id,w | truncate t | load t 1,null | load t 2,n2 | load t 3,n3 | insert t 4,four

-- case: a table lasts for one transaction
BEGIN; CREATE TABLE brief (id int PRIMARY KEY); INSERT INTO brief VALUES (1); DROP TABLE brief; COMMIT;
-- > schema brief id | insert brief 1 | drop brief

-- case: old rows keep the default that a column was added with
INSERT INTO t VALUES (1, 'old');
BEGIN;
ALTER TABLE t ADD n int DEFAULT 1, ADD j jsonb DEFAULT '{"k": [1]}', ADD a int[] DEFAULT '{1,NULL}';
ALTER TABLE t ALTER n SET DEFAULT 2;
COMMIT;
INSERT INTO t (id, v) VALUES (2, 'new');
INSERT INTO t VALUES (3, 'null', NULL, NULL, NULL);
-- > insert t 1,old | schema t id,v,n,j,a | insert t 2,new,2,{"k": [1]},{1,NULL}
-- > insert t 3,null,null,null,null

-- case: a rolled back column does not take its parent's with it
BEGIN;
ALTER TABLE t ADD a int;
SAVEPOINT s;
ALTER TABLE t ADD b text;
INSERT INTO t VALUES (1, 'no', 1, 'no');
ROLLBACK TO s;
INSERT INTO t VALUES (2, 'yes', 2);
COMMIT;
-- > schema t id,v,a | insert t 2,yes,2

-- case: nested savepoints take back only their own changes
BEGIN;
SAVEPOINT a; ALTER TABLE t ADD a int; INSERT INTO t VALUES (1, 'a', 1);
SAVEPOINT b; ALTER TABLE t DROP v; INSERT INTO t VALUES (2, 2);
SAVEPOINT c; ALTER TABLE t ADD c text; INSERT INTO t VALUES (3, 3, 'c'); RELEASE c;
ROLLBACK TO b;
ALTER TABLE t ADD d bool; INSERT INTO t VALUES (4, 'd', 4, true);
COMMIT;
-- > schema t id,v,a | insert t 1,a,1 | schema t id,v,a,d | insert t 4,d,4,true

-- case: a savepoint that wrote only through its child is rolled back
BEGIN;
INSERT INTO t VALUES (1, 'a');
SAVEPOINT a; SAVEPOINT b; ALTER TABLE t DROP v; INSERT INTO t VALUES (2); RELEASE b; ROLLBACK TO a;
INSERT INTO t VALUES (3, 'c');
COMMIT;
-- > insert t 1,a | insert t 3,c

-- case: a rolled back change that no row followed is not seen
BEGIN;
SAVEPOINT s; ALTER TABLE t DROP v; ROLLBACK TO s;
INSERT INTO t VALUES (1, 'a');
SAVEPOINT s; DROP TABLE t; ROLLBACK TO s;
COMMIT;
-- > insert t 1,a

-- case: a transaction has more subtransactions than a snapshot holds
DO $$ BEGIN
    FOR i IN 1..140 LOOP
        BEGIN
            EXECUTE format('ALTER TABLE t RENAME %I TO %I',
                (SELECT attname FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum = 2), 'v' || i);
            IF i >= 137 THEN INSERT INTO t VALUES (i, 'x'); END IF;
            IF i % 2 = 0 THEN RAISE 'undo'; END IF;
        EXCEPTION WHEN raise_exception THEN NULL;
        END;
    END LOOP;
    INSERT INTO t VALUES (0, 'last');
END $$;
-- > schema t id,v137 | insert t 137,x | schema t id,v139 | insert t 139,x | insert t 0,last

-- case: a rolled back transaction leaves no shape behind
BEGIN; ALTER TABLE t ALTER v TYPE int USING 1; INSERT INTO t VALUES (1, 1); ROLLBACK;
INSERT INTO t VALUES (1, 'a');
-- > insert t 1,a

-- case: a type is made and used in one transaction
BEGIN;
CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (a int, m mood);
CREATE TABLE u (p pair); INSERT INTO u VALUES ('(1,ok)');
COMMIT;
ALTER TYPE mood ADD VALUE 'fine';
INSERT INTO u VALUES ('(2,fine)');
-- > schema u p | insert u (1,ok) | insert u (2,fine)

-- case: a composite type gains a field between rows
-- reloads of u: 1
CREATE TYPE pair AS (a int); CREATE TABLE u (p pair);
BEGIN; INSERT INTO u VALUES ('(1)'); TRUNCATE u;
ALTER TYPE pair ADD ATTRIBUTE b text; INSERT INTO u VALUES ('(2,b)'); COMMIT;
-- > schema u p | insert u (1) | truncate u | insert u (2,b)

-- case: a key is built concurrently, rebuilt concurrently and dropped concurrently
-- reloads of k: 2
CREATE TABLE k (id int NOT NULL, v text);
CREATE UNIQUE INDEX CONCURRENTLY k_id ON k (id);
ALTER TABLE k REPLICA IDENTITY USING INDEX k_id;
INSERT INTO k VALUES (1, 'a'); UPDATE k SET id = 2;
REINDEX INDEX CONCURRENTLY k_id;
UPDATE k SET id = 3;
DROP INDEX CONCURRENTLY k_id;
INSERT INTO k VALUES (4, 'b');
-- > schema k id,v | schema k id,v | insert k 1,a | update k 2,a old 1 | update k 3,a old 2
-- > schema k id,v | insert k 4,b

-- case: a partition gets its key from its parent
CREATE TABLE p (id int NOT NULL) PARTITION BY LIST (id);
CREATE TABLE p1 PARTITION OF p DEFAULT;
ALTER TABLE p ADD PRIMARY KEY (id);
INSERT INTO p VALUES (1); DELETE FROM p;
-- > schema p1 id | schema p1 id | insert p1 1 | delete p1 old 1

-- case: a key is replaced
INSERT INTO t VALUES (1, 'a');
BEGIN; ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v); UPDATE t SET v = 'b'; COMMIT;
-- > insert t 1,a | schema t id,v | update t 1,b old a

-- case: a partition has its own column order
CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
CREATE TABLE p2 (v text, id int NOT NULL); INSERT INTO p2 VALUES ('before', 11);
ALTER TABLE p ATTACH PARTITION p2 FOR VALUES FROM (10) TO (20);
INSERT INTO p VALUES (1, 'a'); UPDATE p SET id = 12 WHERE id = 1;
ALTER TABLE p DETACH PARTITION p2 CONCURRENTLY;
DROP TABLE p;
-- > schema p1 id,v | schema p2 v,id | insert p2 before,11 | schema p2 v,id | insert p1 1,a
-- > delete p1 old 1 | insert p2 a,12 | schema p2 v,id | drop p1

-- case: a generated column is stored
CREATE TABLE g (id int PRIMARY KEY, d int GENERATED ALWAYS AS (id * 2) STORED);
INSERT INTO g VALUES (1);
-- > schema g id,d | insert g 1,2

-- case: a table gets its first TOAST file between rows
CREATE TABLE n (id int PRIMARY KEY);
BEGIN; INSERT INTO n VALUES (1); ALTER TABLE n ADD v text; INSERT INTO n VALUES (2, public.long()); COMMIT;
-- > schema n id | insert n 1 | schema n id,v | insert n 2,<32000 bytes>
