-- case: twins
CREATE TABLE log (n int, body text, list text[]);
INSERT INTO log SELECT g % 2, big(1), ARRAY[big(g % 3)] FROM generate_series(1, 40) g;
-- then
DELETE FROM log WHERE ctid = (SELECT min(ctid) FROM log); UPDATE log SET n = n + 2;
BEGIN; INSERT INTO log VALUES (7, big(7)); UPDATE log SET n = 8 WHERE n = 7; UPDATE log SET n = n + 1; COMMIT;
-- then
VACUUM log; COPY log (n) FROM PROGRAM 'seq 100'; UPDATE log SET body = big(2) WHERE n = 3; DELETE FROM log WHERE n = 4;
-- then
ALTER TABLE log SET TABLESPACE spare; UPDATE log SET n = -n;
-- then
ALTER TABLE log ALTER n TYPE int8; UPDATE log SET n = 1 WHERE n < -50;

-- case: moved_rows
CREATE TABLE log (n int); INSERT INTO log SELECT g FROM generate_series(1, 9) g;
-- then
DELETE FROM log WHERE n < 5; VACUUM FULL log; INSERT INTO log SELECT g FROM generate_series(1, 9) g;
VACUUM FULL t; UPDATE t SET v = 'by key';
-- then
-- reloads of log: 1
UPDATE log SET n = 0 WHERE n = 7;
-- then
-- reloads of t: 1
VACUUM FULL t; ALTER TABLE t DROP CONSTRAINT t_pkey; INSERT INTO t VALUES (1, 'twice'); DELETE FROM t WHERE id = 2;
VACUUM FULL log; TRUNCATE log; INSERT INTO log VALUES (1), (1); UPDATE log SET n = 2;

-- case: keyless_full
CREATE TABLE link (a int NOT NULL, b int NOT NULL, w int, UNIQUE (a, b)); ALTER TABLE link REPLICA IDENTITY FULL;
INSERT INTO link SELECT g, g, 0 FROM generate_series(1, 1000) g;
-- then
DELETE FROM link WHERE a = 1; UPDATE link SET w = 1 WHERE a = 2;

-- case: deferrable_key
CREATE TABLE seat (pos int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED, who text);
INSERT INTO seat SELECT g, 'p' || g FROM generate_series(1, 5) g;
-- then
UPDATE seat SET pos = pos + 1;
-- then
ALTER TABLE seat REPLICA IDENTITY FULL; UPDATE seat SET pos = pos + 1;

-- case: matview_concurrently
CREATE MATERIALIZED VIEW per_v AS SELECT v, count(*) AS n FROM t GROUP BY v; CREATE UNIQUE INDEX ON per_v (v);
-- then
INSERT INTO t VALUES (3, 'a'); REFRESH MATERIALIZED VIEW CONCURRENTLY per_v;
-- then
REFRESH MATERIALIZED VIEW per_v; DELETE FROM t WHERE id < 3; REFRESH MATERIALIZED VIEW CONCURRENTLY per_v;

-- case: identity_index_dropped
CREATE TABLE acct (id int PRIMARY KEY, org int NOT NULL, v text);
CREATE UNIQUE INDEX acct_ri ON acct (org, id); ALTER TABLE acct REPLICA IDENTITY USING INDEX acct_ri;
INSERT INTO acct SELECT g, g % 2, big(g) FROM generate_series(1, 6) g;
-- then
REINDEX INDEX CONCURRENTLY acct_ri; UPDATE acct SET org = 5 WHERE id = 1; DELETE FROM acct WHERE id = 6;
-- then
DROP INDEX CONCURRENTLY acct_ri; UPDATE acct SET id = id + 10 WHERE id < 3; DELETE FROM acct WHERE id = 3;
-- then
ALTER TABLE acct REPLICA IDENTITY DEFAULT; UPDATE acct SET id = id + 20;

-- case: key_comes_and_goes
-- then
UPDATE t SET v = 'c'; ALTER TABLE t REPLICA IDENTITY NOTHING; UPDATE t SET id = 5 WHERE id = 1;
-- then
ALTER TABLE t DROP CONSTRAINT t_pkey; INSERT INTO t VALUES (2, 'c'); UPDATE t SET v = 'd';
-- then
BEGIN; DELETE FROM t WHERE ctid = (SELECT min(ctid) FROM t WHERE id = 2);
ALTER TABLE t ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT; UPDATE t SET id = -id; COMMIT;

-- case: partition_leaf_key
CREATE TABLE visit (id int NOT NULL, bucket int NOT NULL, note text) PARTITION BY RANGE (bucket);
CREATE TABLE visit_0 PARTITION OF visit (PRIMARY KEY (id)) FOR VALUES FROM (0) TO (10);
CREATE TABLE visit_1 PARTITION OF visit (PRIMARY KEY (id)) FOR VALUES FROM (10) TO (20);
CREATE TABLE visit_2 (note text, id int PRIMARY KEY, bucket int NOT NULL); INSERT INTO visit_2 VALUES ('a', 1, 25);
INSERT INTO visit SELECT g, g, big(g) FROM generate_series(1, 15) g;
-- then
UPDATE visit SET id = -id WHERE id = 3; DELETE FROM visit WHERE id = 4; UPDATE visit SET bucket = 12 WHERE id = 5;
-- then
ALTER TABLE visit ATTACH PARTITION visit_2 DEFAULT; UPDATE visit SET id = id + 100;
-- then
ALTER TABLE visit DETACH PARTITION visit_0; UPDATE visit_0 SET id = -id; DELETE FROM visit WHERE bucket > 13;
