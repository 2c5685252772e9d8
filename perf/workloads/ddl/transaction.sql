SELECT nextval('widths') AS width \gset
BEGIN;
ALTER TABLE altered ALTER note TYPE varchar(:width);
INSERT INTO altered (note) VALUES ('altered');
COMMIT;
