SELECT format('CREATE TABLE wide AS SELECT %s FROM generate_series(1, 1000) AS n',
              string_agg(format('%s AS c%s', value, c), ', '))
FROM generate_series(1, 200) AS c,
     LATERAL (SELECT (ARRAY['n * 1009', 'left(md5(n::text), 12)', 'round(n / 7.0, 2)',
                            'now() + n * interval ''1 s''', 'n % 2 = 0'])[c % 5 + 1]) AS it (value)
\gexec
SELECT current_setting('data_directory') || '/rows.copy' AS file \gset
COPY wide TO :'file';
