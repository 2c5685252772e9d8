//! A loopback relay in front of a source, which counts its answers and can hold up a connection.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use super::Source;

/// Where the next connection is held up.
#[derive(Clone, Copy, Debug)]
pub enum Hold {
    /// The server does not get the request with this text, nor learn that its client has gone.
    Request(&'static str),
    /// The client gets no more once the server has sent this many bytes, over all connections.
    AfterBytes(usize),
}

#[derive(Default)]
struct State {
    next: Option<Hold>,
    /// Those that are held go on when this changes.
    releases: usize,
    held: usize,
    answer_bytes: usize,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    released: Condvar,
}

pub struct Relay {
    port: u16,
    shared: Arc<Shared>,
}

impl Relay {
    pub fn new(source: &Source) -> Self {
        let (listener, shared) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Shared>::default());
        let relay = Self { port: listener.local_addr().unwrap().port(), shared: shared.clone() };
        let socket = source.socket_dir().join(format!(".s.PGSQL.{}", source.port()));
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let (server, shared) = (UnixStream::connect(&socket).unwrap(), shared.clone());
                thread::spawn(move || shared.pass_on(&client, &server));
            }
        });
        relay
    }

    pub fn url(&self) -> String {
        self.url_as("postgres")
    }

    pub fn url_as(&self, role: &str) -> String {
        format!("postgresql://{role}@127.0.0.1:{}/app?sslmode=disable", self.port)
    }

    pub fn hold_next(&self, hold: Hold) {
        self.shared.state.lock().unwrap().next = Some(hold);
    }

    /// How often a connection has been held up.
    pub fn held(&self) -> usize {
        self.shared.state.lock().unwrap().held
    }

    /// All that the server has sent.
    pub fn answer_bytes(&self) -> usize {
        self.shared.state.lock().unwrap().answer_bytes
    }

    pub fn release(&self) {
        self.shared.state.lock().unwrap().releases += 1;
        self.shared.released.notify_all();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.release();
    }
}

impl Shared {
    fn pass_on(&self, client: &TcpStream, server: &UnixStream) {
        client.set_nodelay(true).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                self.copy(server, client, |state, bytes| {
                    state.answer_bytes += bytes.len();
                    matches!(state.next, Some(Hold::AfterBytes(most)) if state.answer_bytes > most)
                });
                _ = client.shutdown(Shutdown::Both);
            });
            self.copy(client, server, |state, bytes| {
                let has = |text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
                matches!(state.next, Some(Hold::Request(text)) if has(text))
            });
            _ = server.shutdown(Shutdown::Both);
        })
    }

    fn copy(&self, mut from: impl Read, mut to: impl Write, holds: fn(&mut State, &[u8]) -> bool) {
        let mut bytes = [0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut bytes) {
            let mut state = self.state.lock().unwrap();
            if holds(&mut state, &bytes[..length]) {
                (state.next, state.held) = (None, state.held + 1);
                let releases = state.releases;
                state = self.released.wait_while(state, |it| it.releases == releases).unwrap();
            }
            drop(state);
            if to.write_all(&bytes[..length]).is_err() {
                break;
            }
        }
    }
}
