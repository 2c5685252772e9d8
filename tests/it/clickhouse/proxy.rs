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

    fn start(server: &ClickHouse, is_lossy: bool, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy = Self { port, upstream: server.port(), seen: Arc::default(), is_lossy };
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
        let mut server = TcpStream::connect(("127.0.0.1", self.upstream))?;
        server.write_all(&[head.as_bytes(), b"Connection: close\r\n\r\n", &body].concat())?;
        server.read_to_end(&mut reply)?;

        let mut unpacked = Vec::new();
        if lz4_flex::frame::FrameDecoder::new(body.as_slice()).read_to_end(&mut unpacked).is_ok() {
            body = unpacked;
        }
        let statement = String::from_utf8_lossy(&body).into_owned();
        let mut seen = self.seen.lock().unwrap();
        let is_lost =
            self.is_lossy && !statement.starts_with("SELECT") && !seen.contains(&statement);
        seen.push(statement);
        drop(seen);
        client.get_mut().write_all(if is_lost { &[] } else { &reply })?;
        client.get_mut().flush()
    }
}
