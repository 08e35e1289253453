//! The instance metadata service, version 2.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::header::DATE;
use reqwest::{RequestBuilder, StatusCode};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::MissedTickBehavior;

use crate::model::clock::{self, Server};
use crate::model::notice::Notice;
use crate::model::notice::message::is_instance_id;
use crate::model::notice::metadata::Topic;
use crate::model::time::{Time, millis, seconds};
use crate::model::{Instance, Observation};

const TIMEOUT: Duration = seconds(1);
/// IMDS shares 1,024 packets a second with the node's DNS.
const URGENT_POLL: Duration = millis(500);
const SLOW_POLL: Duration = seconds(10);
const LARGEST_ANSWER: usize = 64 * 1024;

#[derive(Clone)]
pub struct Imds {
    http: reqwest::Client,
    endpoint: String,
    token: Arc<Mutex<Option<String>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    instance_id: String,
    region: Option<String>,
    private_ip: Option<String>,
    pending_time: Option<String>,
}

impl Imds {
    pub fn new(endpoint: &str) -> Result<Self> {
        // IMDS refuses what a proxy forwards, and is plain HTTP, so no CA roots are needed.
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT).build()?;
        Ok(Self { http, endpoint: endpoint.trim_end_matches('/').to_owned(), token: Arc::default() })
    }

    /// The instance, and its region.
    pub async fn identify(&self) -> Result<(Instance, Option<String>)> {
        let document = self.document().await?;
        let (hostname, mac) = tokio::try_join!(self.get("meta-data/local-hostname"), self.get("meta-data/mac"))?;
        let (mut vpc, mut addresses) = (None, Vec::from_iter(document.private_ip));
        if let Some(mac) = mac {
            let interface = format!("meta-data/network/interfaces/macs/{}", mac.trim());
            let (vpc_path, ipv6_path) = (format!("{interface}/vpc-id"), format!("{interface}/ipv6s"));
            let ipv6;
            (vpc, ipv6) = tokio::try_join!(self.get(&vpc_path), self.get(&ipv6_path))?;
            addresses.extend(ipv6.iter().flat_map(|lines| lines.split_whitespace()).map(str::to_owned));
        }
        let instance = Instance {
            id: document.instance_id,
            started: document.pending_time.as_deref().and_then(Time::parse),
            vpc: vpc.map(|vpc| vpc.trim().to_owned()),
            addresses,
            // With several search domains, there is a name for each.
            hostname: hostname.and_then(|names| names.split_whitespace().next().map(str::to_lowercase)),
        };
        Ok((instance, document.region))
    }

    pub async fn notices(&self, topic: Topic) -> Result<Vec<Notice>> {
        read(topic, self.get(topic.path()).await?.as_deref())
    }

    async fn document(&self) -> Result<Document> {
        let body = self.get("dynamic/instance-identity/document").await?.context("IMDS has no identity document")?;
        let document: Document = serde_json::from_str(&body).context("IMDS gave an unreadable identity document")?;
        ensure!(is_instance_id(&document.instance_id), "IMDS gave no valid instance id");
        Ok(document)
    }

    /// `None` for a path with nothing to report.
    async fn get(&self, path: &str) -> Result<Option<String>> {
        for refresh in [false, true] {
            let request = self.http.get(format!("{}/latest/{path}", self.endpoint));
            match fetch(request.header("X-aws-ec2-metadata-token", self.token(refresh).await?)).await? {
                (StatusCode::OK, body) => return Ok(Some(body)),
                (StatusCode::NOT_FOUND, _) => return Ok(None),
                (StatusCode::UNAUTHORIZED, _) => {}
                (status, _) => bail!("IMDS answered {status}"),
            }
        }
        bail!("IMDS refuses its own token")
    }

    async fn token(&self, refresh: bool) -> Result<String> {
        let mut held = self.token.lock().await;
        if let Some(token) = held.as_ref().filter(|_| !refresh) {
            return Ok(token.clone());
        }
        *held = None;
        let request = self.http.put(format!("{}/latest/api/token", self.endpoint));
        let (status, token) = fetch(request.header("X-aws-ec2-metadata-token-ttl-seconds", "21600")).await?;
        ensure!(status == StatusCode::OK, "IMDS answered {status} to a token request");
        ensure!(token.trim().bytes().all(|byte| byte.is_ascii_graphic()), "IMDS gave an unusable token");
        Ok(held.insert(token.trim().to_owned()).clone())
    }

    /// Reports notices as they appear. It ends only if IMDS turns out to speak for another instance.
    pub async fn poll(
        &self,
        instance: &str,
        observations: &UnboundedSender<Observation>,
        on_failure: &dyn Fn(),
    ) -> anyhow::Error {
        let topic = |topic: Topic, interval: Duration| self.poll_topic(topic, interval, observations, on_failure);
        let topics = async {
            tokio::join!(
                topic(Topic::Spot, URGENT_POLL),
                topic(Topic::Lifecycle, URGENT_POLL),
                topic(Topic::Rebalance, SLOW_POLL),
                topic(Topic::Maintenance, SLOW_POLL),
            )
        };
        // A hibernated instance starts again with this process still running.
        let starts = async {
            loop {
                tokio::time::sleep(SLOW_POLL).await;
                let Ok(document) = self.document().await else { continue };
                if document.instance_id != instance {
                    return anyhow!("IMDS says that this is instance {}, not {instance}", document.instance_id);
                }
                if let Some(started) = document.pending_time.as_deref().and_then(Time::parse) {
                    let _ = observations.send(Observation::InstanceStarted(started));
                }
            }
        };
        tokio::select! {
            error = starts => error,
            _ = topics => anyhow!("polling IMDS has ended"),
        }
    }

    async fn poll_topic(
        &self,
        topic: Topic,
        interval: Duration,
        observations: &UnboundedSender<Observation>,
        on_failure: &dyn Fn(),
    ) {
        let mut ticks = tokio::time::interval(interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut known, mut failures): (Option<Option<String>>, u32) = (None, 0);
        while !observations.is_closed() {
            ticks.tick().await;
            let news = self.get(topic.path()).await.and_then(|body| match known.as_ref() == Some(&body) {
                true => Ok(None),
                false => read(topic, body.as_deref()).map(|notices| Some((body, notices))),
            });
            match news {
                Ok(news) => {
                    failures = 0;
                    if let Some((body, notices)) = news {
                        known = Some(body);
                        let _ = observations.send(Observation::Metadata(topic, notices));
                    }
                }
                Err(error) => {
                    on_failure();
                    failures = failures.saturating_add(1);
                    if failures.is_power_of_two() && failures > 1 {
                        tracing::warn!(path = topic.path(), error = format!("{error:#}"), "cannot read IMDS");
                    }
                }
            }
        }
    }
}

fn read(topic: Topic, body: Option<&str>) -> Result<Vec<Notice>> {
    body.map_or(Ok(Vec::new()), |text| topic.read(text, Time::now()).context("IMDS gave an unreadable answer"))
}

async fn fetch(request: RequestBuilder) -> Result<(StatusCode, String)> {
    let unanswered = |error: reqwest::Error| anyhow!("no answer from IMDS: {}", anyhow!(error).root_cause());
    let sent = clock::uptime();
    let mut response = request.send().await.map_err(unanswered)?;
    response.headers().get(DATE).into_iter().for_each(|date| clock::record(Server::Imds, date.as_bytes(), sent));
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unanswered)? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= LARGEST_ANSWER, "IMDS gave an answer of over {LARGEST_ANSWER} bytes");
    }
    Ok((response.status(), String::from_utf8_lossy(&body).into_owned()))
}
