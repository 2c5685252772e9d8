COPY narrow FROM 'rows.copy';
