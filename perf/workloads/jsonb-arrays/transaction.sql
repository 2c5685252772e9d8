INSERT INTO documents (body, numbers, tags)
SELECT jsonb_build_object('n', n, 'name', md5(CAST(random() AS text)), 'price', n / 7.0,
                          'lines', jsonb_build_array(jsonb_build_object('sku', n, 'note', 'a "b"'),
                                                     jsonb_build_object('sku', -n, 'gift', true))),
       ARRAY(SELECT generate_series(n * 1000, n * 1000 + 19)), ARRAY['red', 'two words', 'tag' || n]
FROM generate_series(1, 100) AS n;
