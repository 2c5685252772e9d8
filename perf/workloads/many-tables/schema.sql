SELECT format('CREATE TABLE t%s (id bigint, amount integer, note varchar(40))', n)
FROM generate_series(1, 10000) AS n \gexec
