CREATE TABLE samples AS
SELECT string_agg(md5(n::text), '') AS plain,
       string_agg(repeat(md5(n::text), 4), '') FILTER (WHERE n <= 2048) AS packed
FROM generate_series(1, 32768) AS n;
CREATE TABLE attachments (id bigserial PRIMARY KEY, plain text, packed text);
ALTER TABLE attachments ALTER plain SET STORAGE EXTERNAL;
