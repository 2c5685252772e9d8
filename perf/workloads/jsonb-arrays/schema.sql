CREATE TABLE documents (id bigserial PRIMARY KEY, body jsonb, numbers integer[], tags text[]);
