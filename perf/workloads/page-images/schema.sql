CREATE TABLE pages (id integer PRIMARY KEY, touched integer, body text) WITH (fillfactor = 90);
INSERT INTO pages SELECT n, 0, repeat(md5(n::text), 6) FROM generate_series(1, 64000) AS n;
VACUUM ANALYZE pages;
