CALL take_steps();
