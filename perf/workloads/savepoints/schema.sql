CREATE TABLE steps (id bigserial PRIMARY KEY, step integer);
CREATE PROCEDURE take_steps() LANGUAGE plpgsql AS $$
BEGIN
    FOR n IN 1..1000 LOOP
        BEGIN
            INSERT INTO steps (step) VALUES (n);
            IF n % 10 = 0 THEN RAISE 'undone'; END IF;
        EXCEPTION WHEN raise_exception THEN NULL;
        END;
    END LOOP;
END $$;
