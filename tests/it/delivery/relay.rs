//! A loopback relay in front of a source, which can hold up the bytes of a COPY.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::support::Source;

#[derive(Default)]
struct Shared {
    /// How many more connections are held up once their COPY has begun.
    to_hold: AtomicUsize,
    /// Those that are held go on when this changes.
    releases: AtomicUsize,
    held: AtomicUsize,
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
                thread::spawn(move || pass_on(&client, &server, &shared));
            }
        });
        relay
    }

    pub fn url(&self) -> String {
        format!("postgresql://postgres@127.0.0.1:{}/app?sslmode=disable", self.port)
    }

    /// The next COPY gets no answer, and the server never learns that its client has gone.
    pub fn hold_next_copy(&self) {
        self.shared.to_hold.store(1, SeqCst);
    }

    pub fn copies_held(&self) -> usize {
        self.shared.held.load(SeqCst)
    }

    pub fn release(&self) {
        self.shared.releases.fetch_add(1, SeqCst);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.release();
    }
}

fn pass_on(mut client: &TcpStream, mut server: &UnixStream, shared: &Shared) {
    client.set_nodelay(true).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || {
            _ = io::copy(&mut server, &mut client);
            _ = client.shutdown(Shutdown::Both);
        });
        let mut bytes = [0; 16 << 10];
        while let Ok(length @ 1..) = client.read(&mut bytes) {
            let is_copy = memchr::memmem::find(&bytes[..length], b"COPY (").is_some();
            if is_copy && shared.to_hold.swap(0, SeqCst) > 0 {
                let releases = shared.releases.load(SeqCst);
                shared.held.fetch_add(1, SeqCst);
                while shared.releases.load(SeqCst) == releases {
                    thread::sleep(Duration::from_millis(10));
                }
            }
            if server.write_all(&bytes[..length]).is_err() {
                break;
            }
        }
        _ = server.shutdown(Shutdown::Both);
    })
}
