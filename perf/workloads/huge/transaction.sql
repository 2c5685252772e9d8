INSERT INTO bulk SELECT n, repeat(md5(CAST(n AS text)), 31) FROM generate_series(1, CAST(:rows AS int)) AS n;
