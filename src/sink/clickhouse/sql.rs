//! Names and text in ClickHouse's SQL.

fn quoted(text: &str, quote: char) -> String {
    let escaped = text.replace('\\', r"\\").replace(quote, &format!("\\{quote}"));
    format!("{quote}{escaped}{quote}")
}

pub fn name(name: &str) -> String {
    quoted(name, '`')
}

pub fn qualified(database: &str, table: &str) -> String {
    format!("{}.{}", name(database), name(table))
}

pub fn text(text: &str) -> String {
    quoted(text, '\'')
}

pub fn bytes_or_null(bytes: Option<&[u8]>) -> String {
    bytes.map_or("NULL".into(), |it| format!("unhex('{}')", hex::encode(it)))
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}
