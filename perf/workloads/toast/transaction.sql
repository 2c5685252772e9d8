INSERT INTO attachments (plain, packed) SELECT plain || random(), packed || random() FROM samples;
