//! Picks a host and takes a new connection to the point where it accepts queries.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::User;
use postgres_protocol::message::frontend;
use rustls::ClientConnection;
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use super::conninfo::Host;
use super::passfile::{self, Login};
use super::wire::Wire;
use super::{ConnInfo, PgError, auth, tls};

const CANNOT_CONNECT_NOW: &str = "57P03";
const NOT_ADMITTED: &str = "28000";
const WRONG_PASSWORD: &str = "28P01";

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
/// The last good host comes first, or a dead one would cost each of our brief sessions a timeout.
/// Returns the host's index too.
pub fn connect(info: &ConnInfo, purpose: Purpose) -> Result<(Session, usize), PgError> {
    let passes = match info.option("target_session_attrs").unwrap_or("any") {
        "prefer-standby" => &["standby", "any"][..],
        kind => &[kind],
    };
    let mut failures = Vec::new();
    for kind in passes {
        failures.clear();
        let in_turn = info.hosts.iter().enumerate().cycle().skip(info.last_host.load(Relaxed));
        for (index, host) in in_turn.take(info.hosts.len()) {
            let addresses = addresses(host).unwrap_or_else(|error| {
                failures.push((host, error.into()));
                Vec::new()
            });
            for address in &addresses {
                let failure = match (Attempt { info, purpose, host, address }).run() {
                    Ok((wire, parameters)) if parameters.suit(kind) => {
                        info.last_host.store(index, Relaxed);
                        return Ok(((wire, parameters), index));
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
    Err(no_host_left(info, failures))
}

fn no_host_left(info: &ConnInfo, mut failures: Vec<(&Host, PgError)>) -> PgError {
    let kind = match failures.as_slice() {
        [(_, PgError::Server { .. })] => return failures.remove(0).1,
        [.., (_, PgError::Io(error))] => error.kind(),
        _ => io::ErrorKind::Other,
    };
    let mut reasons: Vec<_> =
        failures.iter().map(|(host, error)| format!("{host}: {error}")).collect();
    reasons.dedup();
    let remedy = match info.option("host").or(info.option("hostaddr")) {
        // The server has answered, and the reason says what is amiss.
        _ if kind == io::ErrorKind::Other => "",
        Some(_) => ". Check the host and port, and that PostgreSQL is running and listens there",
        None => ". No host was named: for a server elsewhere, write postgres://user@host/database",
    };
    io::Error::new(kind, reasons.join("; ") + remedy).into()
}

fn addresses(host: &Host) -> io::Result<Vec<SockAddr>> {
    Ok(match (host.socket_path(), host.address) {
        (Some(path), _) => match path.to_string_lossy().strip_prefix('@') {
            Some(name) => vec![SockAddr::unix(format!("\0{name}"))?],
            None => vec![SockAddr::unix(path)?],
        },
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

fn require_peer(socket: &Socket, wanted: &str) -> Result<(), PgError> {
    let uid = getsockopt(socket, PeerCredentials).map_err(io::Error::from)?.uid();
    match User::from_uid(uid.into()).ok().flatten().map(|user| user.name) {
        Some(name) if name == wanted => Ok(()),
        name => Err(PgError::Auth(format!(
            "requirepeer={wanted}, but the server on that socket runs as user {}; check the host",
            name.unwrap_or(uid.to_string())
        ))),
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
        if !self.info.starts_with_tls() && !offers_tls(&mut wire)? {
            if mode == "prefer" {
                return self.log_in(wire);
            }
            let problem = format!("it has ssl = off, but sslmode={mode}. Change one of the two");
            return Err(io::Error::other(problem).into());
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
        if self.info.starts_with_tls() && !wire.has_agreed_protocol() {
            return Err(PgError::Auth(
                "the server does not confirm in TLS that it is PostgreSQL, which \
                 sslnegotiation=direct requires; remove that option"
                    .into(),
            ));
        }
        Ok(wire)
    }

    fn dial(&self) -> Result<Wire, PgError> {
        let seconds =
            |keyword| self.info.positive(keyword).map(|count| Duration::from_secs(count.into()));
        let socket = Socket::new(self.address.domain(), Type::STREAM, None)?;
        let timeout = self.info.connect_timeout();
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        match timeout {
            Some(timeout) => socket.connect_timeout(self.address, timeout)?,
            None => socket.connect(self.address)?,
        }
        if self.address.is_unix() {
            self.info.option("requirepeer").map_or(Ok(()), |user| require_peer(&socket, user))?;
            return Ok(Wire::new(socket, deadline)?);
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
        Ok(Wire::new(socket, deadline)?)
    }

    fn log_in(&self, mut wire: Wire) -> Result<Session, PgError> {
        wire.send(&self.startup_message()?)?;
        auth::authenticate(&mut wire, self.info, || self.password())
            .map_err(|error| self.trace_password(error))?;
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

    /// Several places may hold a password, and the one that was mended may not be the one in use.
    fn trace_password(&self, mut error: PgError) -> PgError {
        if let PgError::Server { sqlstate, detail, .. } = &mut error
            && sqlstate == WRONG_PASSWORD
        {
            let origin = match self.info.option("password") {
                Some(_) => self.info.password_origin.into(),
                None => self.password_file().unwrap_or_default().display().to_string(),
            };
            let is_padded = self.password().is_ok_and(|it| it.trim_ascii() != it);
            let padding = if is_padded { ", with white space at one end" } else { "" };
            *detail = Some(format!("The password came from {origin}{padding}"));
        }
        error
    }

    fn password_file(&self) -> Option<PathBuf> {
        self.info.file("passfile", ".pgpass")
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
        let file = self.password_file().ok_or_else(|| "there is no password file".to_owned());
        file.and_then(|file| passfile::lookup(&file, &login)).map_err(|reason| {
            PgError::Auth(format!(
                "the server wants a password for role \"{}\", but none was given and {reason}. \
                 Put it in the password file, PGPASSWORD or the connection string: walpump does \
                 not store it",
                login.user
            ))
        })
    }
}
