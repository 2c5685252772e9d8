\set table random(1, 10000)
\set id random(1, 1000000000)
INSERT INTO t:table VALUES (:id, :table, 'a note');
