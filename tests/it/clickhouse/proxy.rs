//! A loopback relay in front of ClickHouse, which can lose replies and speak TLS.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::DATABASE;
use crate::support::ClickHouse;

/// Given a statement and whether it has come before, says what is done before memory runs out, if it does.
type Shortage = fn(&str, bool) -> Option<Vec<String>>;

#[derive(Clone, Copy)]
enum Quirk {
    None,
    /// The first reply to each statement that changes something is lost.
    Lossy,
    /// It answers as a replica does after `REPLACE PARTITION`.
    LacksQuorumPart,
    LacksMemory(Shortage),
}

const NOT_IN_QUORUM: &str = "HTTP/1.1 500 Internal Server Error\r\nX-ClickHouse-Exception-Code: 289\r\n\
    Connection: close\r\n\r\nCode: 289. Replica doesn't have part '1_0_0_1'. (REPLICA_IS_NOT_IN_QUORUM)";
const NO_MEMORY: &str = "HTTP/1.1 500 Internal Server Error\r\nX-ClickHouse-Exception-Code: 241\r\n\
    Connection: close\r\n\r\nCode: 241. DB::Exception: memory limit exceeded. (MEMORY_LIMIT_EXCEEDED)";
const DONE: &str = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";

#[derive(Clone)]
pub struct Proxy {
    port: u16,
    upstream: u16,
    /// Each statement, with the data of an insert.
    seen: Arc<Mutex<Vec<String>>>,
    quirk: Quirk,
    /// The query id of each statement.
    ids: Arc<Mutex<Vec<String>>>,
    /// A statement that holds this text is neither passed on nor answered.
    hangs_at: Arc<Mutex<Option<&'static str>>>,
}

impl Proxy {
    pub fn plain(server: &ClickHouse) -> Self {
        Self::start(server, Quirk::None, None)
    }

    pub fn lossy(server: &ClickHouse) -> Self {
        Self::start(server, Quirk::Lossy, None)
    }

    pub fn lacking_quorum_part(server: &ClickHouse) -> Self {
        Self::start(server, Quirk::LacksQuorumPart, None)
    }

    pub fn lacking_memory(server: &ClickHouse, shortage: Shortage) -> Self {
        Self::start(server, Quirk::LacksMemory(shortage), None)
    }

    pub fn secure(server: &ClickHouse, tls: ServerConfig) -> Self {
        Self::start(server, Quirk::None, Some(Arc::new(tls)))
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

    fn start(server: &ClickHouse, quirk: Quirk, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let (seen, ids, hangs_at) = Default::default();
        let proxy = Self { port, upstream: server.port(), seen, quirk, ids, hangs_at };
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

    fn own_reply(&self, head: &str, statement: &str) -> Option<&'static str> {
        let reads_rows = statement.contains("SELECT")
            && statement.contains(&format!("FROM `{DATABASE}`."))
            && !statement.starts_with("CREATE");
        if let Quirk::LacksMemory(shortage) = self.quirk {
            for part in shortage(statement, self.count(statement) > 0)? {
                let length = |text: &str| format!("ength: {}\r\n", text.len());
                let head = head.replace(&length(statement), &length(&part));
                self.pass_on(&head, part.as_bytes(), &mut Vec::new()).unwrap();
            }
            Some(NO_MEMORY)
        } else if !matches!(self.quirk, Quirk::LacksQuorumPart) {
            None
        } else if statement.starts_with("SYSTEM SYNC REPLICA") {
            Some(DONE)
        } else {
            (reads_rows && head.contains("select_sequential_consistency=1"))
                .then_some(NOT_IN_QUORUM)
        }
    }

    fn pass_on(&self, head: &str, body: &[u8], reply: &mut Vec<u8>) -> io::Result<usize> {
        let mut server = TcpStream::connect(("127.0.0.1", self.upstream))?;
        server.write_all(&[head.as_bytes(), b"Connection: close\r\n\r\n", body].concat())?;
        server.read_to_end(reply)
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
        if let Some(own) = self.own_reply(&head, &statement) {
            reply = own.into();
        } else if !hangs {
            self.pass_on(&head, &body, &mut reply)?;
        }
        let statement = statement.into_owned();
        let mut seen = self.seen.lock().unwrap();
        let is_lost = matches!(self.quirk, Quirk::Lossy)
            && !statement.starts_with("SELECT")
            && !seen.contains(&statement);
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
