CREATE TABLE narrow (id integer, amount integer);
SELECT current_setting('data_directory') || '/rows.copy' AS file \gset
COPY (SELECT n, n * 7 FROM generate_series(1, 10000) AS n) TO :'file';
