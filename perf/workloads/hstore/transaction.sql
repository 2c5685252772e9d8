INSERT INTO labelled (labels)
SELECT hstore(ARRAY['n', CAST(n AS text), 'name', md5(CAST(random() AS text)), 'colour', 'red'])
FROM generate_series(1, 100) AS n;
