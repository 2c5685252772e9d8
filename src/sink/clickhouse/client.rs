//! ClickHouse's HTTP interface, and which of its errors are worth waiting out.

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use serde::de::DeserializeOwned;
use tracing::{info, warn};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::settings::Url;
use crate::error::{Class, Context, Error, Result};
use crate::pgwire::crypto_provider;
use crate::runtime::Stop;
use crate::telemetry::Waits;

/// Sent with every statement.
const SETTINGS: &[(&str, &str)] = &[
    // An answer must mean that the statement is done, on every replica.
    ("wait_end_of_query", "1"),
    ("async_insert", "0"),
    ("alter_sync", "2"),
    ("mutations_sync", "2"),
    ("distributed_ddl_output_mode", "none"),
    ("select_sequential_consistency", "1"),
    // By default a column that does not match is dropped or converted in silence.
    ("input_format_skip_unknown_fields", "0"),
    ("input_format_native_allow_types_conversion", "0"),
    ("max_query_size", "1073741824"),
    ("max_table_size_to_drop", "0"),
    ("max_partition_size_to_drop", "0"),
    // Defaults that a profile may have changed, so that answers are stale, cut short or misread.
    ("use_query_cache", "0"),
    ("final", "0"),
    ("limit", "0"),
    ("read_overflow_mode", "throw"),
    ("result_overflow_mode", "throw"),
    ("timeout_overflow_mode", "throw"),
    ("data_type_default_nullable", "0"),
    ("replace_running_query", "0"),
    ("send_progress_in_http_headers", "0"),
];
const QUORUM: &[(&str, &str)] = &[("insert_quorum", "auto"), ("insert_quorum_parallel", "0")];

/// Overload, a restart, a lost replica or Keeper, a full disk, or an answer that says neither way.
pub const PASSING_ERRORS: &[(u32, &str)] = &[
    (3, "UNEXPECTED_END_OF_FILE"),
    (75, "CANNOT_WRITE_TO_FILE_DESCRIPTOR"),
    (76, "CANNOT_OPEN_FILE"),
    (95, "CANNOT_READ_FROM_SOCKET"),
    (96, "CANNOT_WRITE_TO_SOCKET"),
    (159, "TIMEOUT_EXCEEDED"),
    (173, "CANNOT_ALLOCATE_MEMORY"),
    (201, "QUOTA_EXCEEDED"),
    (202, "TOO_MANY_SIMULTANEOUS_QUERIES"),
    (203, "NO_FREE_CONNECTION"),
    (209, "SOCKET_TIMEOUT"),
    (210, "NETWORK_ERROR"),
    (216, "QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING"),
    (225, "NO_ZOOKEEPER"),
    (234, "NO_REPLICA_HAS_PART"),
    (236, "ABORTED"),
    (241, "MEMORY_LIMIT_EXCEEDED"),
    (242, "TABLE_IS_READ_ONLY"),
    (243, "NOT_ENOUGH_SPACE"),
    (244, "UNEXPECTED_ZOOKEEPER_ERROR"),
    (252, "TOO_MANY_PARTS"),
    (254, "NO_ACTIVE_REPLICAS"),
    (265, "NO_AVAILABLE_REPLICA"),
    (279, "ALL_CONNECTION_TRIES_FAILED"),
    (285, "TOO_FEW_LIVE_REPLICAS"),
    (286, "UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE"),
    (289, "REPLICA_IS_NOT_IN_QUORUM"),
    (319, "UNKNOWN_STATUS_OF_INSERT"),
    (341, "UNFINISHED"),
    (384, "PART_IS_TEMPORARILY_LOCKED"),
    (394, "QUERY_WAS_CANCELLED"),
    (416, "REPLICA_STATUS_CHANGED"),
    (425, "SYSTEM_ERROR"),
    (439, "CANNOT_SCHEDULE_TASK"),
    (473, "DEADLOCK_AVOIDED"),
    (499, "S3_ERROR"),
    (500, "AZURE_BLOB_STORAGE_ERROR"),
    (517, "CANNOT_ASSIGN_ALTER"),
    (529, "NOT_A_LEADER"),
    (571, "DATABASE_REPLICATION_FAILED"),
    (667, "NOT_INITIALIZED"),
    (692, "TOO_MANY_MUTATIONS"),
    (722, "ASYNC_LOAD_WAIT_FAILED"),
    (733, "TABLE_IS_BEING_RESTARTED"),
    (735, "QUERY_WAS_CANCELLED_BY_CLIENT"),
    (745, "SERVER_OVERLOADED"),
    (999, "KEEPER_EXCEPTION"),
    (1000, "POCO_EXCEPTION"),
];
/// This comes under the code of whatever step met it.
const DISK_FULL: &str = "No space left on device";
const LOGIN_CODES: &[u32] = &[192, 193, 194, 195, 516];

const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// How long a stop lets a statement be tried again. ClickHouse can answer a statement before it frees
/// its query id, and so refuse the next. To give up on that would cost the last checkpoint.
const STOP_PATIENCE: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A statement that takes longer is not abandoned: its id makes the next attempt wait for it.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Client {
    agent: ureq::Agent,
    pub url: Url,
    /// Statements under one id run one at a time, so one whose answer was lost cannot land late.
    query_id: String,
    pub wants_quorum: bool,
    waits: Waits,
    stop: Stop,
}

impl Client {
    pub fn new(url: &Url, query_id: String, stop: &Stop) -> Self {
        let roots = if url.is_secure() {
            rustls_native_certs::load_native_certs().certs
        } else {
            Vec::new()
        };
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(crypto_provider());
        let config = (ureq::Agent::config_builder().http_status_as_error(false).max_redirects(0))
            .tls_config(tls.root_certs(RootCerts::Specific(Arc::new(roots))).build())
            // A proxy would see the password in plain HTTP, and few will open a tunnel for it.
            .proxy(ureq::Proxy::try_from_env().filter(|_| url.is_secure()))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            // Below the three seconds after which older servers close an idle connection.
            .max_idle_age(Duration::from_secs(2))
            .build();
        Self {
            agent: config.into(),
            url: url.clone(),
            query_id,
            wants_quorum: false,
            waits: Waits::default(),
            stop: stop.clone(),
        }
    }

    pub fn watched_by(self, waits: &Waits) -> Self {
        Self { waits: waits.clone(), ..self }
    }

    /// Makes sure that it is ClickHouse that answers, and that it takes the login.
    pub fn greet(&self) -> Result<()> {
        match self.run("SELECT 1 FORMAT TSV")?.as_slice() {
            b"1\n" => Ok(()),
            other => Err(self.unexpected(format_args!("SELECT 1 gave {:?}", excerpt(other)))),
        }
    }

    /// Gives back an error that concerns only its statement or table. Fails if no other statement
    /// would do better, as after a stop or with a refused login.
    pub fn confine(&self, error: Error) -> Result<Error> {
        if error.class() != Class::Permanent {
            return Err(error);
        }
        self.persist(|_| self.greet()).map(|()| error)
    }

    /// For another thread, once whatever an earlier run sent on this lane has ended.
    pub fn lane(&self, name: &str) -> Result<Self> {
        let lane = Self { query_id: format!("{}-{name}", self.query_id), ..self.clone() };
        lane.persist(|_| lane.run("SELECT 1"))?;
        Ok(lane)
    }

    /// One attempt. An error of class `Retry` leaves it open whether the statement ran.
    pub fn run(&self, statement: &str) -> Result<Vec<u8>> {
        self.post(&[], statement.as_bytes())
    }

    pub fn rows<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<T>> {
        let answer = self.run(&format!(
            "{query} SETTINGS output_format_json_quote_64bit_integers = 0 FORMAT JSONEachRow"
        ))?;
        let rows =
            serde_json::Deserializer::from_slice(&answer).into_iter().collect::<Result<_, _>>();
        rows.map_err(|error| self.unexpected(error))
    }

    pub fn unexpected(&self, what: impl std::fmt::Display) -> Error {
        Error::permanent(format!(
            "{} does not answer as ClickHouse does: {what}. Check the URL, and any proxy on the way",
            self.url
        ))
    }

    /// A statement and its data, compressed once for any number of attempts.
    pub fn pack(parts: &[&[u8]], out: &mut Vec<u8>) {
        let frame =
            lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max256KB);
        let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, out);
        let written = parts.iter().try_for_each(|part| encoder.write_all(part));
        written.and_then(|()| Ok(encoder.finish()?)).expect("a Vec takes any bytes");
    }

    pub fn insert(&self, packed: &[u8]) -> Result<()> {
        self.post(&[("Content-Encoding", "lz4")], packed).map(|_| ())
    }

    /// An answer of any length, which may take any time.
    pub fn stream(&self, query: &str) -> Result<impl Read> {
        Ok(self.request(&[], query.as_bytes(), None)?.into_reader())
    }

    pub fn lost(&self, error: impl std::fmt::Display) -> Error {
        Error::retry(format!("cannot reach ClickHouse at {}: {error}", self.url))
    }

    fn post(&self, headers: &[(&str, &str)], body: &[u8]) -> Result<Vec<u8>> {
        let answer = self.request(headers, body, Some(ANSWER_TIMEOUT))?;
        answer.into_with_config().read_to_vec().map_err(|error| self.lost(error))
    }

    fn request(
        &self,
        headers: &[(&str, &str)],
        body: &[u8],
        timeout: Option<Duration>,
    ) -> Result<ureq::Body> {
        let Url { user, password, .. } = &self.url;
        let login = base64::engine::general_purpose::STANDARD.encode(format!("{user}:{password}"));
        let settings = SETTINGS.iter().chain(if self.wants_quorum { QUORUM } else { &[] }).copied();
        let request = self
            .agent
            .post(self.url.endpoint())
            .query_pairs(settings)
            .query("query_id", &self.query_id);
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let request = request.config().timeout_per_call(timeout).build();
        let lost = |error| self.unreachable(&error);
        let mut response =
            request.header("Authorization", format!("Basic {login}")).send(body).map_err(lost)?;
        let code = response.headers().get("X-ClickHouse-Exception-Code");
        let code = code.and_then(|code| code.to_str().ok()?.parse::<u32>().ok());
        let status = response.status();
        if status.is_success() && code.is_none() {
            return Ok(response.into_body());
        }
        let answer = response.body_mut().read_to_vec().map_err(lost)?;
        let said = excerpt(&answer);
        let is_passing =
            |code| PASSING_ERRORS.iter().any(|it| it.0 == code) || said.contains(DISK_FULL);
        Err(match code {
            Some(code) if LOGIN_CODES.contains(&code) => Error::permanent(format!(
                "ClickHouse refused the login of {}. Correct the user or password in --sink, or set CLICKHOUSE_PASSWORD",
                self.url
            )),
            Some(code) if is_passing(code) => Error::retry(format!("ClickHouse said: {said}")),
            Some(code) => Error::permanent(format!("ClickHouse said: {said}{}", remedy(code))),
            // A proxy in front of it.
            None if status.is_server_error() || [408, 429].contains(&status.as_u16()) => {
                Error::retry(format!("{} answered {status}", self.url))
            }
            None => self.unexpected(format_args!("{status}: {said}")),
        })
    }

    fn unreachable(&self, error: &ureq::Error) -> Error {
        let cause = match error {
            ureq::Error::Io(error) => error.get_ref().and_then(|cause| cause.downcast_ref()),
            ureq::Error::Rustls(cause) => Some(cause),
            _ => None,
        };
        match cause {
            Some(cause @ rustls::Error::InvalidCertificate(_)) => Error::permanent(format!(
                "cannot trust ClickHouse at {}: {cause}. Check the host's name, or set \
                 SSL_CERT_FILE to the certificate of the authority that signed it",
                self.url
            )),
            _ => {
                let endpoint = self.url.endpoint().parse().unwrap_or_default();
                let proxy = self.agent.config().proxy().filter(|it| !it.is_no_proxy(&endpoint));
                let way =
                    proxy.map(|it| format!(", through the proxy {} (see NO_PROXY)", it.host()));
                self.lost(format_args!(
                    "{}{}. Check that it is running, and the URL's port: usually 8123 for http \
                     and 8443 for https",
                    error.to_string().trim_start_matches("io: "),
                    way.unwrap_or_default()
                ))
            }
        }
    }

    /// Repeats `work` while it fails for a passing reason. It is told whether it has failed before.
    pub fn persist<T>(&self, mut work: impl FnMut(bool) -> Result<T>) -> Result<T> {
        let (mut backoff, mut told) = (Duration::ZERO, None::<Instant>);
        let (began, wait) = (Instant::now(), self.waits.begin());
        loop {
            let error = match work(!backoff.is_zero()) {
                Err(error) if error.class() == Class::Retry => error,
                Ok(done) if told.is_some() => {
                    info!("ClickHouse is back after {} s", began.elapsed().as_secs());
                    return Ok(done);
                }
                result => return result,
            };
            if self.stop.requested() {
                if began.elapsed() >= STOP_PATIENCE {
                    return Err(Error::stopped()).context(|| error);
                }
                backoff = STOP_PATIENCE / 20;
                std::thread::sleep(backoff);
                continue;
            }
            // One failure is often just a connection that was closed while idle.
            if !backoff.is_zero() {
                wait.fail(&error);
                if told.is_none_or(|told| told.elapsed() > 12 * LONGEST_BACKOFF) {
                    warn!("{error}. Waiting for it");
                    told = Some(Instant::now());
                }
            }
            backoff = (2 * backoff).clamp(Duration::from_millis(10), LONGEST_BACKOFF);
            self.stop.sleep(backoff);
        }
    }
}

fn excerpt(answer: &[u8]) -> String {
    String::from_utf8_lossy(answer).trim().chars().take(600).collect()
}

/// What to add to an exception's text.
fn remedy(code: u32) -> &'static str {
    const UNKNOWN_SETTING: u32 = 115;
    const READONLY: u32 = 164;
    const SETTING_CONSTRAINT_VIOLATION: u32 = 452;
    const ACCESS_DENIED: u32 = 497;
    match code {
        UNKNOWN_SETTING => ". Upgrade ClickHouse",
        READONLY | SETTING_CONSTRAINT_VIOLATION => {
            ". Name a user who may write, and may change settings"
        }
        ACCESS_DENIED => ". Grant that in ClickHouse",
        _ => ". Mend that in ClickHouse. If one table causes it, --exclude-table leaves that out",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_outlasts_a_brief_refusal_but_not_an_outage() {
        let stop = Stop::default();
        let client = Client::new(&"http://localhost/sink".parse().unwrap(), String::new(), &stop);
        stop.request();
        let busy = || Err(Error::retry("busy"));
        assert_eq!(client.persist(|has_failed| if has_failed { Ok(()) } else { busy() }), Ok(()));
        assert!(client.persist(|_| busy()).unwrap_err().is_stop());
    }
}
