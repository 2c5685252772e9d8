//! A loopback relay in front of ClickHouse, which can lose replies and speak TLS.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::DATABASE;
use crate::support::ClickHouse;

#[derive(Clone)]
pub struct Proxy {
    port: u16,
    upstream: u16,
    /// Each statement, with the data of an insert.
    seen: Arc<Mutex<Vec<String>>>,
    /// The first reply to each statement that changes something is lost.
    is_lossy: bool,
    /// The query id of each statement.
    ids: Arc<Mutex<Vec<String>>>,
    /// A statement that holds this text is neither passed on nor answered.
    hangs_at: Arc<Mutex<Option<&'static str>>>,
}

impl Proxy {
    pub fn plain(server: &ClickHouse) -> Self {
        Self::start(server, false, None)
    }

    pub fn lossy(server: &ClickHouse) -> Self {
        Self::start(server, true, None)
    }

    pub fn secure(server: &ClickHouse, tls: ServerConfig) -> Self {
        Self::start(server, false, Some(Arc::new(tls)))
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://walpump:{}@127.0.0.1:{}/{DATABASE}", ClickHouse::PASSWORD, self.port)
    }

    /// How many statements so far hold `text`.
    pub fn count(&self, text: &str) -> usize {
        self.seen.lock().unwrap().iter().filter(|statement| statement.contains(text)).count()
    }

    /// The query ids of the statements so far that hold `text`, as they stand in a URL.
    pub fn query_ids(&self, text: &str) -> Vec<String> {
        let (seen, ids) = (self.seen.lock().unwrap(), self.ids.lock().unwrap());
        let chosen = seen.iter().zip(ids.iter()).filter(|(statement, _)| statement.contains(text));
        chosen.map(|(_, id)| id.clone()).collect()
    }

    pub fn hang_at(&self, text: Option<&'static str>) {
        *self.hangs_at.lock().unwrap() = text;
    }

    fn start(server: &ClickHouse, is_lossy: bool, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let (seen, ids, hangs_at) = Default::default();
        let proxy = Self { port, upstream: server.port(), seen, is_lossy, ids, hangs_at };
        let worker = proxy.clone();
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let (worker, tls) = (worker.clone(), tls.clone());
                thread::spawn(move || match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                    Some(tls) => worker.relay(StreamOwned::new(tls, client)),
                    None => worker.relay(client),
                });
            }
        });
        proxy
    }

    /// One request, after which both connections close.
    fn relay(&self, client: impl Read + Write) -> io::Result<()> {
        let (mut client, mut head, mut length) = (BufReader::new(client), String::new(), 0);
        for line in client.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty()) {
            if let Some(number) = line.to_lowercase().strip_prefix("content-length: ") {
                length = number.parse().unwrap();
            }
            head += &format!("{line}\r\n");
        }
        if head.is_empty() {
            return Ok(());
        }
        let (mut body, mut reply) = (vec![0; length], Vec::new());
        client.read_exact(&mut body)?;

        let mut unpacked = Vec::new();
        let is_packed =
            lz4_flex::frame::FrameDecoder::new(body.as_slice()).read_to_end(&mut unpacked).is_ok();
        let statement = String::from_utf8_lossy(if is_packed { &unpacked } else { &body });
        let hangs = self.hangs_at.lock().unwrap().is_some_and(|text| statement.contains(text));
        if !hangs {
            let mut server = TcpStream::connect(("127.0.0.1", self.upstream))?;
            server.write_all(&[head.as_bytes(), b"Connection: close\r\n\r\n", &body].concat())?;
            server.read_to_end(&mut reply)?;
        }
        let statement = statement.into_owned();
        let mut seen = self.seen.lock().unwrap();
        let is_lost =
            self.is_lossy && !statement.starts_with("SELECT") && !seen.contains(&statement);
        seen.push(statement);
        let id = head.split(['?', '&', ' ']).find_map(|it| it.strip_prefix("query_id="));
        self.ids.lock().unwrap().push(id.unwrap_or_default().into());
        drop(seen);
        if hangs {
            return client.read_to_end(&mut reply).map(drop);
        }
        client.get_mut().write_all(if is_lost { &[] } else { &reply })?;
        client.get_mut().flush()
    }
}
