-- Random values for tests. They follow setseed().
CREATE SCHEMA gen;

CREATE FUNCTION gen.int(low bigint, high bigint) RETURNS bigint LANGUAGE sql
RETURN low + floor(random() * (high - low + 1))::bigint;

CREATE FUNCTION gen.pick(VARIADIC choices text[]) RETURNS text LANGUAGE sql
RETURN choices[gen.int(1, cardinality(choices))];

CREATE FUNCTION gen.chars(alphabet text, length bigint) RETURNS text LANGUAGE sql
RETURN (SELECT coalesce(string_agg(substr(alphabet, gen.int(1, length(alphabet))::int, 1), ''), '')
        FROM generate_series(1, length));

CREATE FUNCTION gen.hex(length bigint) RETURNS text LANGUAGE sql
RETURN gen.chars('0123456789abcdef', length);

-- A signed integer of at most so many bits, with small ones as likely as large ones.
CREATE FUNCTION gen.signed(bits int) RETURNS bigint LANGUAGE sql
RETURN ('x' || gen.hex(16))::bit(64)::bigint >> gen.int(64 - bits, 63)::int;

CREATE FUNCTION gen.unsigned32() RETURNS bigint LANGUAGE sql
RETURN gen.signed(33) & 4294967295;

-- Text that needs every kind of quoting.
CREATE FUNCTION gen.text(shortest int, longest int) RETURNS text LANGUAGE sql
RETURN gen.chars(E'abcdefgXYZ019   ''"\\,(){}[]:/\n\r\t\b\f\x01\x1f\x7féß€漢😀', gen.int(shortest, longest));

CREATE FUNCTION gen.numeric(longest int) RETURNS numeric LANGUAGE sql
RETURN (gen.pick('', '-') || '0' || gen.chars('0000123456789', gen.int(0, longest)) || '.'
        || gen.chars('0000123456789', gen.int(0, longest))
        || gen.pick('', '', 'e' || gen.int(-9 * longest, 9 * longest)))::numeric;

-- Any mantissa and exponent, or a short decimal, which may lie halfway between two floats.
CREATE FUNCTION gen.float8() RETURNS float8 LANGUAGE sql
RETURN CASE gen.int(0, 3)
    WHEN 0 THEN (1 + random()) * 2::float8 ^ gen.int(-1074, 1023)
    WHEN 1 THEN (random() - 0.5) * 10::float8 ^ gen.int(-6, 20)
    ELSE (gen.signed(54) || 'e' || gen.int(-20, 24))::float8 END;

CREATE FUNCTION gen.float4() RETURNS float4 LANGUAGE sql
RETURN CASE gen.int(0, 3)
    WHEN 0 THEN ((1 + random()) * 2::float8 ^ gen.int(-149, 126))::float4
    WHEN 1 THEN ((random() - 0.5) * 10::float8 ^ gen.int(-6, 10))::float4
    ELSE (gen.signed(25) || 'e' || gen.int(-10, 11))::float4 END;

CREATE FUNCTION gen.point() RETURNS point LANGUAGE sql RETURN point(gen.float8(), gen.float8());

CREATE FUNCTION gen.points() RETURNS text LANGUAGE sql
RETURN (SELECT string_agg(gen.point()::text, ',') FROM generate_series(1, gen.int(1, 5)));

CREATE FUNCTION gen.time() RETURNS time LANGUAGE sql
RETURN time '00:00' + (gen.int(0, 86399) || '.0' || ' s')::interval
       + ('0.' || gen.chars('0123456789', gen.int(1, 6)) || ' s')::interval * gen.int(0, 1);

CREATE FUNCTION gen.timestamp() RETURNS timestamp LANGUAGE sql
RETURN date '2000-01-01' + greatest(gen.signed(27), gen.int(-2451545, -700000))::int + gen.time();

CREATE FUNCTION gen.inet() RETURNS inet LANGUAGE sql
RETURN CASE gen.int(0, 2)
    WHEN 0 THEN set_masklen(inet '0.0.0.0' + gen.unsigned32(), least(gen.int(0, 60), 32)::int)
    ELSE set_masklen((SELECT string_agg(gen.pick('0', '0', '0', '0', 'ffff', gen.hex(gen.int(1, 4))), ':')
                      FROM generate_series(1, 8))::inet, least(gen.int(0, 250), 128)::int) END;

CREATE FUNCTION gen.jsonb(depth int) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    -- Every 32nd entry of a container is stored differently.
    width int := gen.int(0, CASE WHEN depth = 1 AND random() < 0.2 THEN 70 ELSE 4 END);
BEGIN
    RETURN CASE gen.int(0, CASE WHEN depth > 0 THEN 6 ELSE 2 END)
        WHEN 0 THEN gen.pick('null', 'true', 'false')::jsonb
        WHEN 1 THEN to_jsonb(gen.numeric(8))
        WHEN 2 THEN to_jsonb(gen.text(0, 20))
        WHEN 3 THEN (SELECT coalesce(jsonb_agg(gen.jsonb(depth - 1)), '[]') FROM generate_series(1, width))
        ELSE (SELECT coalesce(jsonb_object_agg(gen.text(0, 6), gen.jsonb(depth - 1)), '{}')
              FROM generate_series(1, width)) END;
END $$;

CREATE FUNCTION gen.lexeme() RETURNS text LANGUAGE sql
RETURN '''' || replace(replace(gen.text(1, 7), '\', '\\'), '''', '''''') || '''';

CREATE FUNCTION gen.tsvector() RETURNS tsvector LANGUAGE sql
RETURN (SELECT string_agg(gen.lexeme() || gen.pick('', ':' || gen.int(1, 16383) || gen.chars('ABCD', 1),
                                                   ':1,' || gen.int(2, 99) || 'B,100A'), ' ')
        FROM generate_series(1, gen.int(1, 8)))::tsvector;

CREATE FUNCTION gen.tsquery(depth int) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE gen.int(0, CASE WHEN depth > 0 THEN 5 ELSE 0 END)
        WHEN 0 THEN gen.lexeme() || gen.pick('', ':' || gen.chars('*ABCD', gen.int(1, 4)))
        WHEN 1 THEN '!' || gen.tsquery(depth - 1)
        ELSE format('(%s %s %s)', gen.tsquery(depth - 1),
                    gen.pick('&', '|', '<->', '<' || gen.int(0, 16384) || '>'), gen.tsquery(depth - 1)) END;
END $$;

CREATE FUNCTION gen.path_predicate(depth int) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE gen.int(0, CASE WHEN depth > 0 THEN 6 ELSE 3 END)
        WHEN 0 THEN gen.path(depth - 1) || gen.pick(' == ', ' != ', ' < ', ' > ', ' <= ', ' >= ') || gen.path(depth - 1)
        WHEN 1 THEN gen.path(depth - 1) || ' starts with ' || gen.pick('"a"', '$v')
        WHEN 2 THEN gen.path(depth - 1) || ' like_regex "^\\d\"é"'
                    || gen.pick('', ' flag "xq"', ' flag "' || gen.chars('ismq', 2) || '"')
        WHEN 3 THEN 'exists (' || gen.path(depth - 1) || ')'
        WHEN 4 THEN format(gen.pick('!(%s)', '(%s) is unknown'), gen.path_predicate(depth - 1))
        ELSE format('(%s) %s (%s)', gen.path_predicate(depth - 1), gen.pick('&&', '||'),
                    gen.path_predicate(depth - 1)) END;
END $$;

CREATE FUNCTION gen.path(depth int) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE gen.int(0, CASE WHEN depth > 0 THEN 7 ELSE 0 END)
        WHEN 0 THEN gen.pick('$', '$', '$v', 'null', 'true', 'false', '(' || gen.numeric(3) || ')',
                             to_json(gen.text(0, 5))::text)
        WHEN 1 THEN format('(%s %s %s)', gen.path(depth - 1), gen.chars('+-*/%', 1), gen.path(depth - 1))
        WHEN 2 THEN format('(%s%s)', gen.chars('+-', 1), gen.path(depth - 1))
        WHEN 3 THEN format('%s ? (%s)', gen.path(depth - 1), gen.path_predicate(depth - 1))
        WHEN 4 THEN format('%s[%s, 1 to %s]', gen.path(depth - 1), gen.path(depth - 1), gen.path(depth - 1))
        WHEN 5 THEN format('(%s).type()', gen.path_predicate(depth - 1))
        ELSE gen.path(depth - 1) || gen.pick(
            '.' || to_json(gen.text(0, 5)), '.*', '[*]', '[last]', '.**', '.**{2}', '.**{last}', '.**{1 to 3}',
            '.**{2 to last}', '.**{last to 2}', '.size()', '.abs()', '.floor()', '.ceiling()', '.double()',
            '.keyvalue()', '.datetime()', '.datetime("HH24")', ' ? (@ > 1)') END;
END $$;
