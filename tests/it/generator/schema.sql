CREATE EXTENSION hstore;
-- Under this name walpump does not know it, so its values go through the shadow.
UPDATE pg_proc SET probin = '$libdir/hstore.so' WHERE proname = 'hstore_out';
CREATE SCHEMA other;
CREATE TYPE mood AS ENUM ('m0', 'm1');
CREATE TYPE pair AS (a int, b text);
CREATE DOMAIN amount AS numeric(12, 2);
CREATE TABLE anchor (id int PRIMARY KEY);
CREATE MATERIALIZED VIEW summary AS SELECT id FROM anchor WHERE id % 2 = 0;
CREATE UNIQUE INDEX ON summary (id);

-- The input text of a type's nth value. Some texts are compressed, and some stored out of line.
CREATE FUNCTION sample(type regtype, n int) RETURNS text LANGUAGE sql STABLE AS $$
SELECT CASE WHEN n % 7 > 0 THEN CASE type
    WHEN 'text'::regtype THEN CASE n % 5
        WHEN 0 THEN (SELECT string_agg(md5(n || '.' || g), '') FROM generate_series(1, 200) g)
        WHEN 1 THEN repeat('é' || n, 2000)
        ELSE 'say "' || n || '"' END
    WHEN 'bool'::regtype THEN (n % 2)::text
    WHEN 'numeric'::regtype THEN CASE n % 11 WHEN 1 THEN 'NaN' WHEN 2 THEN n || '.50' ELSE n || '.25' END
    WHEN 'date'::regtype THEN CASE n % 5 WHEN 1 THEN 'infinity' ELSE (date '2020-01-01' + n)::text END
    WHEN 'interval'::regtype THEN n || CASE n % 3 WHEN 1 THEN ' months' ELSE ' hours' END
    WHEN 'timestamp'::regtype THEN (timestamp '2020-01-01' + n * interval '1.5 s')::text
    WHEN 'timestamptz'::regtype THEN (date '2020-01-01' + n)::text
    WHEN 'int[]'::regtype THEN CASE n % 5 WHEN 1 THEN ARRAY[[n], [0]] ELSE ARRAY[n, NULL] END::text
    WHEN 'jsonb'::regtype THEN jsonb_build_object('n', n)::text
    WHEN 'hstore'::regtype THEN 'n=>' || n
    WHEN 'mood'::regtype THEN (SELECT enumlabel::text FROM pg_enum WHERE enumsortorder = 1 + n % 2)
    WHEN 'pair'::regtype THEN json_populate_record(NULL::pair, json_build_object('a', n, 'b', 'x y'))::text
    WHEN 'mood[]'::regtype THEN ARRAY(SELECT enumlabel FROM pg_enum WHERE enumsortorder <= n % 3)::text
    WHEN 'pair[]'::regtype THEN ARRAY[json_populate_record(NULL::pair, json_build_object('a', n)), NULL]::text
    ELSE n::text END END $$;

-- Names and values for every column that a table has now, but its key.
CREATE FUNCTION columns(t regclass, salt int) RETURNS TABLE (name name, value text) LANGUAGE sql AS $$
SELECT attname, format('sample(%L, id + %s)::%s', atttypid::regtype, salt + attnum, format_type(atttypid, atttypmod))
FROM pg_attribute WHERE attrelid = t AND attnum > 0 AND NOT attisdropped AND attname <> 'id' ORDER BY attnum $$;

CREATE PROCEDURE fill(t regclass, low int, high int) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE (SELECT format('INSERT INTO %s (id%s) SELECT id%s FROM generate_series(%s, %s) id ON CONFLICT DO NOTHING',
                           t, string_agg(', ' || name, ''), string_agg(', ' || value, ''), low, high)
             FROM columns(t, low));
END $$;

-- Sets one column, so that large values in the others stay untouched.
CREATE PROCEDURE change(t regclass, low int, high int) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE coalesce((SELECT format('UPDATE %s SET %I = %s WHERE id BETWEEN %s AND %s', t, name, value, low, high)
                      FROM columns(t, high) ORDER BY md5(name || low) LIMIT 1), 'SELECT');
END $$;

-- The same key, under a new index.
CREATE PROCEDURE rekey(t regclass, key text) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE (SELECT format('ALTER TABLE %s DROP CONSTRAINT %I, ADD PRIMARY KEY %s', t, conname, key)
             FROM pg_constraint WHERE conrelid = t AND contype = 'p');
END $$;

CREATE TABLE witness (id serial PRIMARY KEY, relation int8, rows jsonb);

-- Puts the rows that a table and its descendants have now into the stream. The lock keeps other
-- commits to them from coming between, and is not logged.
CREATE PROCEDURE witness(t regclass) LANGUAGE plpgsql AS $$
DECLARE member oid;
BEGIN
    EXECUTE format('LOCK %s IN SHARE MODE', t);
    FOR member IN
        WITH RECURSIVE tree (oid) AS (SELECT t::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid)
        SELECT oid FROM tree JOIN pg_class USING (oid) WHERE relkind = 'r' AND relpersistence = 'p'
    LOOP
        EXECUTE (SELECT format('INSERT INTO witness (relation, rows) SELECT %s, coalesce(jsonb_agg(ARRAY[%s]), ''[]'') FROM ONLY %s',
                               member, string_agg(format('CASE num_nulls(%I) WHEN 0 THEN concat(%1$I) END', attname), ', ' ORDER BY attnum),
                               member::regclass)
                 FROM pg_attribute WHERE attrelid = member AND attnum > 0 AND NOT attisdropped);
    END LOOP;
END $$;
