//! Stands between the agent and a service, and misbehaves when told to.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behaviour {
    Forward,
    /// Takes requests, and never answers.
    Hang,
    Reset,
    /// Gives every request this status and body. It suits only plain HTTP.
    Answer(u16, &'static str),
    /// Answers like that only the requests that hold this text.
    AnswerSome(&'static str, u16, &'static str),
}

#[derive(Clone)]
pub struct Proxy {
    pub port: u16,
    behaviour: watch::Sender<Behaviour>,
    faults: Arc<AtomicUsize>,
}

impl Proxy {
    /// Forwards to a port on loopback, for as long as the runtime lasts.
    pub async fn start(behind: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy = Self { port, behaviour: watch::Sender::new(Behaviour::Forward), faults: Arc::default() };
        let Self { behaviour, faults, .. } = proxy.clone();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let mut changes = behaviour.subscribe();
                let (now, faults) = (*changes.borrow_and_update(), faults.clone());
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = changes.changed() => {}
                        _ = serve(near, behind, now) => {
                            faults.fetch_add((now != Behaviour::Forward).into(), Ordering::Relaxed);
                        }
                    }
                });
            }
        });
        proxy
    }

    /// Also drops the connections that are open.
    pub fn behave(&self, behaviour: Behaviour) {
        self.behaviour.send_replace(behaviour);
    }

    /// How many connections have met a misbehaviour to its end. One that hangs ends when its client gives up.
    pub fn faults(&self) -> usize {
        self.faults.load(Ordering::Relaxed)
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}

async fn serve(mut near: TcpStream, behind: u16, behaviour: Behaviour) -> std::io::Result<()> {
    near.set_nodelay(true)?;
    match behaviour {
        Behaviour::Forward => {
            let mut far = TcpStream::connect(("127.0.0.1", behind)).await?;
            far.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut near, &mut far).await?;
        }
        Behaviour::Hang => _ = tokio::io::copy(&mut near, &mut tokio::io::sink()).await?,
        Behaviour::Reset => near.set_zero_linger()?,
        Behaviour::Answer(status, body) => {
            near.read_u8().await?;
            answer(near, status, body).await?;
        }
        Behaviour::AnswerSome(text, status, body) => {
            let (mut far, mut chunk) = (TcpStream::connect(("127.0.0.1", behind)).await?, vec![0; 1 << 16]);
            let mut reply = chunk.clone();
            loop {
                tokio::select! {
                count = near.read(&mut chunk) => match &chunk[..count?] {
                    [] => break,
                    request if String::from_utf8_lossy(request).contains(text) => return answer(near, status, body).await,
                    request => far.write_all(request).await?,
                },
                count = far.read(&mut reply) => match &reply[..count?] {
                    [] => break,
                    reply => near.write_all(reply).await?,
                },
                }
            }
        }
    }
    Ok(())
}

async fn answer(mut near: TcpStream, status: u16, body: &str) -> std::io::Result<()> {
    let head = format!("HTTP/1.1 {status} Fault\r\nconnection: close\r\ncontent-length: {}", body.len());
    near.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?;
    tokio::io::copy(&mut near, &mut tokio::io::sink()).await.map(drop)
}
