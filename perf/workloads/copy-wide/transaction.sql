COPY wide FROM 'rows.copy';
