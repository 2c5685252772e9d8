//! Splits a connection string into options. A mistake can put the password anywhere in it, so errors
//! quote nothing that could be part of one.

use percent_encoding::percent_decode_str;

use super::keywords::{self, Options};
use crate::error::{Error, Result};

const ESCAPING: &str =
    "in a URL's user, password and database, write @ as %40, / as %2F and % as %25";

pub fn parse(text: &str) -> Result<Options> {
    let trimmed = text.trim_ascii();
    if let Some((scheme, rest)) = trimmed.split_once("://")
        && ["postgresql", "postgres"].iter().any(|known| known.eq_ignore_ascii_case(scheme))
    {
        return parse_url(rest);
    }
    let first_word = trimmed.split('=').next().unwrap_or_default();
    if first_word.contains("://") || (first_word.contains(':') && trimmed.contains('@')) {
        return Err(malformed("a URL must start with postgresql:// or postgres://"));
    }
    if trimmed.is_empty() || trimmed.contains('=') {
        return parse_pairs(text);
    }
    Ok(Options::from([("dbname", trimmed.into())]))
}

/// The inverse of one pair of [`parse`].
pub fn pair(keyword: &str, value: &str) -> String {
    if !value.is_empty() && !value.contains(|c: char| c.is_whitespace() || c == '\'' || c == '\\') {
        return format!("{keyword}={value}");
    }
    format!("{keyword}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
}

fn malformed(problem: &str) -> Error {
    Error::usage(format_args!("bad connection string: {problem}"))
}

fn keyword(name: &str, may_be_secret: bool) -> Result<&'static str> {
    keywords::lookup(name).ok_or_else(|| {
        if may_be_secret || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            malformed(
                "it has an unknown option; check the spelling, and the quoting of the password",
            )
        } else {
            malformed(&format!("unknown option \"{name}\"; correct or remove it"))
        }
    })
}

fn parse_pairs(text: &str) -> Result<Options> {
    let mut options = Options::new();
    let mut after_password = false;
    let mut rest = text.trim_ascii_start();
    while !rest.is_empty() {
        let (name, after) = rest.split_once('=').ok_or_else(|| {
            malformed("a word has no \"=\"; put a value with spaces in single quotes")
        })?;
        let keyword = keyword(name.trim_ascii_end(), after_password)?;
        after_password |= keyword.ends_with("password");
        let (value, after) = take_value(after.trim_ascii_start())?;
        options.insert(keyword, value);
        rest = after.trim_ascii_start();
    }
    Ok(options)
}

fn take_value(text: &str) -> Result<(String, &str)> {
    let quoted = text.starts_with('\'');
    let mut chars = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            Some('\\') => value.extend(chars.next()),
            Some('\'') if quoted => break,
            Some(c) if quoted || !c.is_ascii_whitespace() => value.push(c),
            None if quoted => return Err(malformed("a quoted value has no closing quote")),
            _ => break,
        }
    }
    Ok((value, chars.as_str()))
}

/// Takes what follows the scheme: `[user[:password]@][host][:port][,...][/dbname][?name=value[&...]]`.
fn parse_url(text: &str) -> Result<Options> {
    let (login, rest) =
        text.split_once('@').filter(|(login, _)| !login.contains('/')).unwrap_or(("", text));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    // Otherwise part of a password would become a host or database, and be shown as one.
    if location.contains('@') || (user.contains('?') && user.contains("password=")) {
        return Err(malformed(&format!("it has a stray \"@\"; {ESCAPING}")));
    }
    let (addresses, dbname) = location.split_once('/').unwrap_or((location, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) =
        addresses.split(',').map(split_address).collect::<Result<_>>()?;
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let mut options = Options::new();
    for (keyword, value) in [
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", dbname),
    ] {
        if !value.is_empty() {
            options.insert(keyword, decode(value)?);
        }
    }
    let mut may_be_secret = query.contains('@');
    for parameter in query.split_terminator('&') {
        let (name, value) = parameter
            .split_once('=')
            .filter(|(_, value)| !value.contains('='))
            .ok_or_else(|| malformed("each URL parameter needs exactly one \"=\"; in a value, write = as %3D and & as %26"))?;
        let (keyword, value) = match (decode(name)?.as_str(), decode(value)?) {
            // JDBC's spelling, which libpq takes too.
            ("ssl", value) if value == "true" => ("sslmode", "require".into()),
            (name, value) => (keyword(name, may_be_secret)?, value),
        };
        may_be_secret |= keyword.ends_with("password");
        options.insert(keyword, value);
    }
    Ok(options)
}

fn split_address(address: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = address.strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    bracketed
        .split_once("]:")
        .or_else(|| Some((bracketed.strip_suffix(']')?, "")))
        .filter(|(host, _)| !host.is_empty())
        .ok_or_else(|| malformed("write an IPv6 address as [::1] or [::1]:5432"))
}

fn decode(text: &str) -> Result<String> {
    let is_escape = |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) if text.split('%').skip(1).all(is_escape) => Ok(decoded.into_owned()),
        _ => Err(malformed(&format!("it has a bad percent escape; {ESCAPING}"))),
    }
}
