//! Picks a host and takes a new connection to the point where it accepts queries.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustls::ClientConnection;
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use super::conninfo::Host;
use super::passfile::{self, Login};
use super::wire::Wire;
use super::{ConnInfo, PgError, auth, tls};

const CANNOT_CONNECT_NOW: &str = "57P03";
const NOT_ADMITTED: &str = "28000";

type Session = (Wire, Parameters);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Sql,
    Replication,
}

/// The settings that the server reports unasked.
#[derive(Default)]
pub struct Parameters(HashMap<String, String>);

impl Parameters {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Takes the body of a ParameterStatus.
    pub fn update(&mut self, body: &[u8]) {
        if let Some((name, value)) = String::from_utf8_lossy(body).split_once('\0') {
            self.0.insert(name.into(), value.trim_end_matches('\0').into());
        }
    }

    fn suit(&self, target_session_attrs: &str) -> bool {
        let standby = self.get("in_hot_standby") == Some("on");
        let read_only = standby || self.get("default_transaction_read_only") == Some("on");
        match target_session_attrs {
            "read-write" => !read_only,
            "read-only" => read_only,
            "primary" => !standby,
            "standby" => standby,
            _ => true,
        }
    }
}

/// As in libpq, a host that is down or of the wrong kind is passed over, but a refused login is final.
pub fn connect(info: &ConnInfo, purpose: Purpose) -> Result<Session, PgError> {
    let passes = match info.option("target_session_attrs").unwrap_or("any") {
        "prefer-standby" => &["standby", "any"][..],
        kind => &[kind],
    };
    let mut failures = Vec::new();
    for kind in passes {
        failures.clear();
        for host in &info.hosts {
            let addresses = addresses(host).unwrap_or_else(|error| {
                failures.push((host, error.into()));
                Vec::new()
            });
            for address in &addresses {
                let failure = match (Attempt { info, purpose, host, address }).run() {
                    Ok((wire, parameters)) if parameters.suit(kind) => {
                        return Ok((wire, parameters));
                    }
                    Ok(_) => {
                        io::Error::other(format!("it does not match target_session_attrs={kind}"))
                            .into()
                    }
                    Err(error @ PgError::Io(_)) => error,
                    Err(error) if error.sqlstate() == Some(CANNOT_CONNECT_NOW) => error,
                    Err(error) => return Err(error),
                };
                failures.push((host, failure));
            }
        }
    }
    Err(no_host_left(failures))
}

fn no_host_left(mut failures: Vec<(&Host, PgError)>) -> PgError {
    let kind = match failures.as_slice() {
        [(_, PgError::Server { .. })] => return failures.remove(0).1,
        [.., (_, PgError::Io(error))] => error.kind(),
        _ => io::ErrorKind::Other,
    };
    let mut reasons: Vec<_> =
        failures.iter().map(|(host, error)| format!("{host}: {error}")).collect();
    reasons.dedup();
    let message = format!(
        "cannot connect to {}. Check that the server is running and listens there",
        reasons.join("; nor to ")
    );
    io::Error::new(kind, message).into()
}

fn addresses(host: &Host) -> io::Result<Vec<SockAddr>> {
    Ok(match (host.socket_path(), host.address) {
        (Some(path), _) => vec![SockAddr::unix(path)?],
        (None, Some(address)) => vec![SocketAddr::new(address, host.port).into()],
        (None, None) => {
            (host.name.as_str(), host.port).to_socket_addrs()?.map(Into::into).collect()
        }
    })
}

fn offers_tls(wire: &mut Wire) -> Result<bool, PgError> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    wire.send(&request)?;
    match wire.receive_byte()? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        // Its text is not shown, as nothing vouches for the sender yet.
        b'E' => Err(io::Error::other("it failed before TLS began; its log says why").into()),
        tag => Err(PgError::unexpected(tag)),
    }
}

fn is_refused_login(error: &PgError) -> bool {
    error.sqlstate().is_some_and(|sqlstate| sqlstate.starts_with("28"))
}

/// Of the failures with and without TLS, one is often just that pg_hba.conf wants the other way.
fn more_telling(first: PgError, second: PgError) -> PgError {
    if second.sqlstate() == Some(NOT_ADMITTED) { first } else { second }
}

struct Attempt<'a> {
    info: &'a ConnInfo,
    purpose: Purpose,
    host: &'a Host,
    address: &'a SockAddr,
}

impl Attempt<'_> {
    fn run(&self) -> Result<Session, PgError> {
        let mode = if self.address.is_unix() { "disable" } else { self.info.ssl_mode() };
        let mut wire = self.dial()?;
        if mode == "disable" {
            return self.log_in(wire);
        }
        if mode == "allow" {
            return self.log_in(wire).or_else(|refusal| self.retry_encrypted(refusal));
        }
        if !offers_tls(&mut wire)? {
            if mode == "prefer" {
                return self.log_in(wire);
            }
            return Err(io::Error::other(format!("sslmode={mode}, but it has ssl = off")).into());
        }
        let session = tls::session(self.info, &self.host.name)?;
        let failure = match self.encrypt(wire, session).map(|wire| self.log_in(wire)) {
            Ok(Err(refusal)) if is_refused_login(&refusal) => refusal,
            Ok(outcome) => return outcome,
            // libpq knows more algorithms: never go without TLS where it might have encrypted.
            Err(mismatch @ PgError::Protocol(_)) => return Err(mismatch),
            Err(failed_handshake) => failed_handshake,
        };
        if mode != "prefer" {
            return Err(failure);
        }
        self.log_in(self.dial()?).map_err(|second| more_telling(failure, second))
    }

    fn retry_encrypted(&self, refusal: PgError) -> Result<Session, PgError> {
        if !is_refused_login(&refusal) {
            return Err(refusal);
        }
        let mut wire = self.dial()?;
        if !offers_tls(&mut wire)? {
            return Err(refusal);
        }
        let wire = self.encrypt(wire, tls::session(self.info, &self.host.name)?)?;
        self.log_in(wire).map_err(|second| more_telling(refusal, second))
    }

    fn encrypt(&self, mut wire: Wire, session: ClientConnection) -> Result<Wire, PgError> {
        wire.start_tls(session)
            .map_err(|error| tls::explain_failed_handshake(error, &self.host.name))?;
        Ok(wire)
    }

    fn dial(&self) -> io::Result<Wire> {
        let seconds =
            |keyword| self.info.positive(keyword).map(|count| Duration::from_secs(count.into()));
        let socket = Socket::new(self.address.domain(), Type::STREAM, None)?;
        let timeout = seconds("connect_timeout");
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        match timeout {
            Some(timeout) => socket.connect_timeout(self.address, timeout)?,
            None => socket.connect(self.address)?,
        }
        if self.address.is_unix() {
            return Wire::new(socket, deadline);
        }
        socket.set_tcp_nodelay(true)?;
        if self.info.option("keepalives").map(str::trim) != Some("0") {
            let mut keepalive = TcpKeepalive::new();
            if let Some(idle) = seconds("keepalives_idle") {
                keepalive = keepalive.with_time(idle);
            }
            if let Some(interval) = seconds("keepalives_interval") {
                keepalive = keepalive.with_interval(interval);
            }
            if let Some(count) = self.info.positive("keepalives_count") {
                keepalive = keepalive.with_retries(count);
            }
            socket.set_tcp_keepalive(&keepalive)?;
        }
        let user_timeout_ms = self.info.positive("tcp_user_timeout");
        socket.set_tcp_user_timeout(user_timeout_ms.map(|ms| Duration::from_millis(ms.into())))?;
        Wire::new(socket, deadline)
    }

    fn log_in(&self, mut wire: Wire) -> Result<Session, PgError> {
        wire.send(&self.startup_message()?)?;
        auth::authenticate(&mut wire, self.info, || self.password())?;
        let mut parameters = Parameters::default();
        loop {
            match wire.receive()? {
                (b'S', body) => parameters.update(body),
                // The key for cancelling queries, and notices.
                (b'K' | b'N', _) => {}
                (b'Z', _) => break,
                (b'E', body) => return Err(PgError::from_response(body)),
                (tag, _) => return Err(PgError::unexpected(tag)),
            }
        }
        wire.logged_in();
        Ok((wire, parameters))
    }

    fn startup_message(&self) -> io::Result<BytesMut> {
        let info = self.info;
        let application =
            info.option("application_name").or(info.option("fallback_application_name"));
        let mut fields = BTreeMap::from([
            ("user", info.user()),
            ("database", info.database()),
            ("application_name", application.unwrap_or("walpump")),
            ("client_encoding", "UTF8"),
        ]);
        fields.extend(info.option("options").map(|options| ("options", options)));
        if self.purpose == Purpose::Replication {
            fields.insert("replication", "true");
        }
        fields.extend(info.settings.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let mut message = BytesMut::new();
        frontend::startup_message(fields, &mut message)?;
        Ok(message)
    }

    fn password(&self) -> Result<Vec<u8>, PgError> {
        if let Some(password) = self.info.option("password") {
            return Ok(password.into());
        }
        let login = Login {
            host: self.host.name_in_passfile(),
            port: self.host.port,
            databases: match self.purpose {
                Purpose::Sql => &[self.info.database()],
                Purpose::Replication => &[self.info.database(), "replication"],
            },
            user: self.info.user(),
        };
        let file = self
            .info
            .file("passfile", ".pgpass")
            .ok_or_else(|| "there is no password file".to_owned());
        file.and_then(|file| passfile::lookup(&file, &login)).map_err(|reason| {
            PgError::Auth(format!(
                "the server wants a password for role \"{}\", but none was given and {reason}. \
                 Put it in the password file, PGPASSWORD or the connection string",
                login.user
            ))
        })
    }
}
