//! Where and how to connect: a connection string, completed from service files, the environment and
//! defaults, in libpq's order.

use std::collections::BTreeMap;
use std::env;
use std::fmt::{self, Debug, Display};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use nix::unistd::{Uid, User};

use super::keywords::{self, Options};
use super::{service, syntax};
use crate::error::{Error, Result};

const DEFAULT_PORT: u16 = 5432;
/// libpq has none, but a host that never answers must not keep us from the next one.
const DEFAULT_CONNECT_SECONDS: u32 = 30;

#[derive(Clone)]
pub struct ConnInfo {
    options: Options,
    pub(super) hosts: Vec<Host>,
    /// The index of the host that last let us in. Copies share it.
    pub(super) last_host: Arc<AtomicUsize>,
    pub(super) settings: BTreeMap<String, String>,
    /// Where the `password` option came from, in words.
    pub(super) password_origin: &'static str,
    home: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Host {
    /// A host name, an address or a socket directory. An abstract socket's starts with `@`.
    pub name: String,
    /// From `hostaddr`: where to connect instead of looking `name` up.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub fn socket_path(&self) -> Option<PathBuf> {
        (self.address.is_none() && self.name.starts_with(['/', '@']))
            .then(|| Path::new(&self.name).join(format!(".s.PGSQL.{}", self.port)))
    }

    pub fn name_in_passfile(&self) -> &str {
        if self.name == default_socket_dir() { "localhost" } else { &self.name }
    }
}

impl Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.socket_path() {
            Some(path) => write!(f, "socket {}", path.display()),
            None => write!(f, "{} port {}", self.name, self.port),
        }
    }
}

impl ConnInfo {
    /// Takes a URL, `key=value` pairs or a database name. Of several hosts only the primary will
    /// do, unless the text asks for something else.
    pub fn parse(text: &str) -> Result<Self> {
        let mut info = Self::parse_with(text, &|name| {
            env::var_os(name).map(|value| value.to_string_lossy().into())
        })?;
        if info.has_several_hosts() {
            info.options.entry("target_session_attrs").or_insert("primary".into());
        }
        Ok(info)
    }

    /// A server on a Unix socket. Reads no environment and no file.
    pub fn local(socket_dir: &Path, port: u16, user: &str, database: &str) -> Self {
        let socket_dir = std::path::absolute(socket_dir).unwrap_or_else(|_| socket_dir.into());
        let name = socket_dir.to_string_lossy().into_owned();
        Self {
            options: Options::from([
                ("host", name.clone()),
                ("port", port.to_string()),
                ("user", user.into()),
                ("dbname", database.into()),
                ("connect_timeout", "0".into()),
            ]),
            hosts: vec![Host { name, address: None, port }],
            last_host: Arc::default(),
            settings: BTreeMap::new(),
            password_origin: "nowhere",
            home: None,
        }
    }

    pub fn user(&self) -> &str {
        self.option("user").unwrap_or_default()
    }

    pub fn database(&self) -> &str {
        self.option("dbname").unwrap_or(self.user())
    }

    pub fn with_database(&self, name: &str) -> Self {
        let mut info = self.clone();
        info.options.insert("dbname", name.into());
        info
    }

    pub fn has_several_hosts(&self) -> bool {
        self.hosts.len() > 1
    }

    /// Only the host at this index, whether it is a primary or a standby by now.
    pub(super) fn only_host(&self, index: usize) -> Self {
        let hosts = vec![self.hosts[index].clone()];
        let mut info = Self { hosts, last_host: Arc::default(), ..self.clone() };
        info.options.remove("target_session_attrs");
        info
    }

    /// Adds a start-up parameter, which wins over the user's `options`.
    pub fn with_setting(mut self, name: &str, value: &str) -> Self {
        self.settings.insert(name.to_ascii_lowercase(), value.into());
        self
    }

    /// Text that [`Self::parse`] reads back. It leaves out what [`Self::with_setting`] added.
    pub fn without_password(&self) -> String {
        let public = self.options.iter().filter(|&(&keyword, _)| keyword != "password");
        let pairs: Vec<_> = public.map(|(keyword, value)| syntax::pair(keyword, value)).collect();
        pairs.join(" ")
    }

    /// An empty value counts as none.
    pub(super) fn option(&self, keyword: &str) -> Option<&str> {
        self.options.get(keyword).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(super) fn ssl_mode(&self) -> &str {
        self.option("sslmode").unwrap_or("prefer")
    }

    /// Zero and below count as none.
    pub(super) fn positive(&self, keyword: &str) -> Option<u32> {
        self.option(keyword)?.trim().parse().ok().filter(|&number| number > 0)
    }

    pub(super) fn connect_timeout(&self) -> Option<Duration> {
        let seconds = match self.option("connect_timeout") {
            Some(_) => self.positive("connect_timeout")?,
            None => DEFAULT_CONNECT_SECONDS,
        };
        Some(Duration::from_secs(seconds.into()))
    }

    pub(super) fn starts_with_tls(&self) -> bool {
        self.option("sslnegotiation") == Some("direct")
    }

    /// The file that `keyword` names, or else its default under the home directory.
    pub(super) fn file(&self, keyword: &str, in_home: &str) -> Option<PathBuf> {
        self.option(keyword).map(PathBuf::from).or_else(|| Some(self.home.as_ref()?.join(in_home)))
    }

    /// Reads the text by libpq's rules alone, with `variable` in place of the environment.
    pub fn parse_with(text: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let account = || User::from_uid(Uid::effective()).ok().flatten();
        let home = variable("HOME").map(PathBuf::from).or_else(|| Some(account()?.dir));

        let mut options: Options = keywords::variables()
            .filter_map(|(keyword, name)| Some((keyword, variable(name)?)))
            .collect();
        let (given, mut password_origin) = (syntax::parse(text)?, "PGPASSWORD");
        if let Some(name) =
            given.get("service").or(options.get("service")).filter(|name| !name.is_empty())
        {
            let own = variable("PGSERVICEFILE")
                .map(PathBuf::from)
                .or_else(|| Some(home.as_ref()?.join(".pg_service.conf")));
            let system_dir = variable("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into());
            let files: Vec<_> =
                own.into_iter().chain([Path::new(&system_dir).join("pg_service.conf")]).collect();
            let service = service::find(name, &files)?;
            if service.contains_key("password") {
                password_origin = "the service file";
            }
            options.extend(service);
        }
        if given.contains_key("password") {
            password_origin = "the connection string";
        }
        options.extend(given);
        keywords::check(&mut options)?;

        let (hosts, last_host, settings) = Default::default();
        let mut info = Self { options, hosts, last_host, settings, password_origin, home };
        if info.option("user").is_none() {
            let account = account().ok_or_else(|| {
                Error::usage("this process's user has no name; name a role with user= or PGUSER")
            })?;
            info.options.insert("user", account.name);
        }
        info.options.insert("dbname", info.database().into());
        info.hosts = info.list_hosts()?;
        info.pin_down()?;
        if info.option("sslrootcert") == Some("system")
            && info.options.entry("sslmode").or_insert("verify-full".into()) != "verify-full"
        {
            return Err(Error::usage(
                "sslrootcert=system trusts every public authority, so it needs sslmode=verify-full",
            ));
        }
        if info.starts_with_tls() && ["disable", "allow", "prefer"].contains(&info.ssl_mode()) {
            return Err(Error::usage(
                "sslnegotiation=direct needs sslmode=require, verify-ca or verify-full",
            ));
        }
        Ok(info)
    }

    /// Makes the stored text mean the same from another directory or under other defaults.
    fn pin_down(&mut self) -> Result<()> {
        self.options.entry("host").or_default();
        self.options.entry("port").or_insert(DEFAULT_PORT.to_string());
        for keyword in ["passfile", "sslrootcert", "sslcert", "sslkey"] {
            if let Some(file) = self.option(keyword).filter(|&file| file != "system") {
                self.options.insert(keyword, std::path::absolute(file)?.to_string_lossy().into());
            }
        }
        Ok(())
    }

    fn list_hosts(&self) -> Result<Vec<Host>> {
        let list = |keyword| -> Vec<&str> {
            self.option(keyword).into_iter().flat_map(|text| text.split(',')).collect()
        };
        let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
        let count = names.len().max(addresses.len()).max(1);
        if ![0, count].contains(&names.len()) || ![0, count].contains(&addresses.len()) {
            return Err(Error::usage("host and hostaddr must list equally many entries"));
        }
        if ![0, 1, count].contains(&ports.len()) {
            return Err(Error::usage("give one port, or one for each host"));
        }
        let host = |index: usize| {
            let [name, address, port] =
                [names.get(index), addresses.get(index), ports.get(index).or(ports.first())]
                    .map(|entry| entry.map(|text| text.trim()).filter(|text| !text.is_empty()));
            Ok(Host {
                name: name.or(address).unwrap_or_else(|| default_socket_dir()).into(),
                address: address
                    .map(str::parse)
                    .transpose()
                    .map_err(|_| Error::usage("hostaddr must be a numeric IP address"))?,
                port: port.map_or(Ok(DEFAULT_PORT), parse_port)?,
            })
        };
        (0..count).map(host).collect()
    }
}

fn parse_port(text: &str) -> Result<u16> {
    text.parse()
        .ok()
        .filter(|&port| port > 0)
        .ok_or_else(|| Error::usage("the port must be a number from 1 to 65535"))
}

/// libpq fixes this when it is built: distributions choose the first, and PostgreSQL the second.
fn default_socket_dir() -> &'static str {
    const PACKAGED: &str = "/var/run/postgresql";
    if Path::new(PACKAGED).is_dir() { PACKAGED } else { "/tmp" }
}

impl Display for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "database {} at {} as {}", self.database(), hosts.join(" or "), self.user())
    }
}

impl Debug for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnInfo").field(&self.without_password()).finish()
    }
}
