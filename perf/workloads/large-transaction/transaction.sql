INSERT INTO bulk SELECT n, n % 1000, md5(CAST(n AS text)) FROM generate_series(1, CAST(:rows AS int)) AS n;
