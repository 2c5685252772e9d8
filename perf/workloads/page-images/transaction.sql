CHECKPOINT;
UPDATE pages SET touched = touched + 1 WHERE id % 32 = 0;
