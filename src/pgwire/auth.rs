//! Answers the server's authentication requests.

use bytes::BytesMut;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::frontend;

use super::certificate::end_point_hash;
use super::wire::Wire;
use super::{ConnInfo, PgError};

const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const GSS: u32 = 7;
const SSPI: u32 = 9;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// Returns once the server has accepted the login.
pub fn authenticate(
    wire: &mut Wire,
    info: &ConnInfo,
    password: impl FnOnce() -> Result<Vec<u8>, PgError>,
) -> Result<(), PgError> {
    let (code, data) = request(wire)?;
    info.option("require_auth").map_or(Ok(()), |methods| require(methods, code))?;
    let offers = |mechanism: &str| {
        code == SASL && data.split(|&byte| byte == 0).any(|name| name == mechanism.as_bytes())
    };
    let certificate_hash = wire
        .server_certificate()
        .and_then(end_point_hash)
        .filter(|_| info.option("channel_binding") != Some("disable"));
    let binds = certificate_hash.is_some() && offers(SCRAM_SHA_256_PLUS);
    if !binds && info.option("channel_binding") == Some("require") {
        return Err(PgError::Auth(
            "channel_binding=require, but this login cannot be bound: it needs TLS, and scram-sha-256 in pg_hba.conf".into(),
        ));
    }
    match code {
        OK => return Ok(()),
        CLEARTEXT => send_password(wire, &password()?)?,
        MD5 => {
            let salt = data.try_into().map_err(|_| PgError::unexpected(b'R'))?;
            send_password(wire, md5_hash(info.user().as_bytes(), &password()?, salt).as_bytes())?;
        }
        SASL if binds || offers(SCRAM_SHA_256) => {
            let (mechanism, binding) = match certificate_hash {
                Some(hash) if binds => {
                    (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
                }
                // Lets the server notice that its offer was removed on the way.
                Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
            };
            scram(wire, mechanism, ScramSha256::new(&password()?, binding))?;
        }
        SASL => return Err(refused(String::from_utf8_lossy(&data).replace('\0', " ").trim())),
        GSS => return Err(refused("GSSAPI")),
        SSPI => return Err(refused("SSPI")),
        _ => return Err(refused(&format!("type {code}"))),
    }
    expect(wire, OK).map(drop)
}

/// `methods` lists those that the server may ask for, or each with `!` those that it may not.
fn require(methods: &str, code: u32) -> Result<(), PgError> {
    let asked = match code {
        OK => "none",
        CLEARTEXT => "password",
        MD5 => "md5",
        SASL => "scram-sha-256",
        // These are refused whatever the list says.
        _ => return Ok(()),
    };
    let is_listed = methods.split(',').any(|method| method.trim_start_matches('!') == asked);
    if is_listed != methods.starts_with('!') {
        return Ok(());
    }
    Err(PgError::Auth(format!(
        "the server's way to log in is {asked}, which require_auth={methods} rules out; check the \
         host, and its pg_hba.conf"
    )))
}

fn refused(method: &str) -> PgError {
    PgError::Auth(format!(
        "the server asks for {method} authentication, which walpump lacks; give this role scram-sha-256 or cert in pg_hba.conf"
    ))
}

fn send_password(wire: &mut Wire, password: &[u8]) -> Result<(), PgError> {
    let mut message = BytesMut::new();
    frontend::password_message(password, &mut message)?;
    Ok(wire.send(&message)?)
}

fn scram(wire: &mut Wire, mechanism: &str, mut exchange: ScramSha256) -> Result<(), PgError> {
    let unproven = |error| {
        PgError::Auth(format!(
            "the server did not prove that it knows the password ({error}); check the host"
        ))
    };
    let mut message = BytesMut::new();
    frontend::sasl_initial_response(mechanism, exchange.message(), &mut message)?;
    wire.send(&message.split())?;
    exchange.update(&expect(wire, SASL_CONTINUE)?).map_err(unproven)?;
    frontend::sasl_response(exchange.message(), &mut message)?;
    wire.send(&message)?;
    exchange.finish(&expect(wire, SASL_FINAL)?).map_err(unproven)
}

fn expect(wire: &mut Wire, expected: u32) -> Result<Vec<u8>, PgError> {
    match request(wire)? {
        (code, data) if code == expected => Ok(data),
        (code, _) => Err(PgError::Auth(format!(
            "the server sent authentication step {code} where step {expected} was due; check the host"
        ))),
    }
}

fn request(wire: &mut Wire) -> Result<(u32, Vec<u8>), PgError> {
    loop {
        match wire.receive()? {
            (b'R', &[a, b, c, d, ref data @ ..]) => {
                return Ok((u32::from_be_bytes([a, b, c, d]), data.to_vec()));
            }
            (b'E', body) => return Err(PgError::from_response(body)),
            (b'N', _) => {}
            (tag, _) => return Err(PgError::unexpected(tag)),
        }
    }
}
