//! Turns flags and variables into checked settings, before any connection is made.

pub mod cli;
pub mod shared;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::k8s::Access;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Map, Value};
use tracing::Level;
use wildmatch::WildMatch;

use self::cli::{AgentSettings, ClusterFlags, GateSettings, LogSettings, Settings};
use crate::consul::{Connection, Consul};
use crate::model::time::{parse_duration, seconds};
use crate::model::{Amount, Mistake, OnRebalance, Policy, names, parse_endpoint_hold, parse_switch};
use crate::report::webhook::{Webhook, try_template};

const IMDS_ENDPOINT: &str = "AWS_EC2_METADATA_SERVICE_ENDPOINT";
const IMDS_MODE: &str = "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE";
const QUOTED: &str = "in quotes, which would be taken as part of it; remove them";
/// Read by libraries, which would use the quotes in silence.
const FOREIGN_VARIABLES: [&str; 14] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_ROLE_ARN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "CONSUL_HTTP_ADDR",
    "CONSUL_HTTP_AUTH",
    "CONSUL_HTTP_TOKEN",
    "CONSUL_HTTP_TOKEN_FILE",
    "CONSUL_TLS_SERVER_NAME",
    "KUBECONFIG",
];

pub struct Config {
    pub policy: Policy,
    pub node_name: Option<String>,
    pub cluster_name: Option<String>,
    /// Those that shape a drain, as they were given.
    pub flags: Map<String, Value>,
    pub imds_endpoint: String,
    pub listen: SocketAddr,
    pub dry_run: bool,
    pub logging: Logging,
    pub shutdown_timeout: Duration,
    pub recheck_interval: Duration,
    pub under_systemd: bool,
    pub webhook: Option<Webhook>,
    pub consul: Option<Arc<Consul>>,
}

pub struct GateConfig {
    pub listen: SocketAddr,
    pub logging: Logging,
}

#[derive(Clone, Copy)]
pub struct Logging {
    pub as_json: bool,
    pub level: Level,
}

/// Collects every mistake, so that one failed start names them all.
#[derive(Default)]
struct Reader {
    mistakes: Vec<String>,
}

fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

/// No setting begins or ends in one, and a list that was quoted whole leaves one on its first and last items.
fn is_quoted(text: &str) -> bool {
    text.trim().trim_matches(['"', '\'']) != text.trim()
}

impl Reader {
    /// An empty value counts as not given, as it does in an environment file.
    fn read<T>(&mut self, flag: &str, value: &Option<String>, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let text = given(value)?;
        if is_quoted(text) { Err(QUOTED.to_owned()) } else { parse(text) }
            .map_err(|why| self.mistake(flag, format!("\"{:.80}\" is {why}", text.escape_debug().to_string())))
            .ok()
    }

    /// For a value that may be a secret, and may end in a quote of its own.
    fn refuse_quotes(&mut self, flag: &str, value: Option<&str>) {
        if value.is_some_and(|text| text.trim().starts_with(['"', '\''])) {
            self.mistake(flag, format!("its value is {QUOTED}"));
        }
    }

    fn mistake(&mut self, flag: &str, what: impl std::fmt::Display) {
        self.mistakes.push(match flag.strip_prefix("--") {
            Some(name) => format!("{flag} (LASTCALL_{}): {what}", name.to_uppercase().replace('-', "_")),
            None => format!("{flag}: {what}"),
        });
    }

    fn policy(&mut self, settings: &Settings, has_consul: bool) -> Policy {
        let on_rebalance =
            [("ignore", OnRebalance::Ignore), ("cordon", OnRebalance::Cordon), ("drain", OnRebalance::Drain)];
        let groups = settings.target_group.iter().flat_map(|names| names.split_whitespace());
        let as_given = |text: &str| Ok(text.to_owned());
        let mut target_groups: Vec<String> =
            groups.filter_map(|name| self.read("--target-group", &Some(name.to_owned()), as_given)).collect();
        let hook_pattern = self.read("--lifecycle-hook", &settings.lifecycle_hook, as_given);
        let launch_hook_pattern = self.read("--launch-hook", &settings.launch_hook, as_given);
        target_groups.sort();
        Policy {
            hook_pattern: WildMatch::new_case_insensitive(hook_pattern.as_deref().unwrap_or("lastcall*")),
            launch_hook_pattern: WildMatch::new_case_insensitive(
                launch_hook_pattern.as_deref().unwrap_or("lastcall-launch*"),
            ),
            queue_url: self.read("--queue-url", &settings.queue_url, parse_queue_url),
            drain_timeout: self.read("--drain-timeout", &settings.drain_timeout, parse_timeout),
            surge_timeout: self.read("--surge-timeout", &settings.surge_timeout, parse_timeout).unwrap_or(seconds(300)),
            min_available: self
                .read("--min-available", &settings.min_available, Amount::parse_part)
                .unwrap_or(Amount::Percent(50)),
            endpoint_hold: self
                .read("--endpoint-hold", &settings.endpoint_hold, parse_endpoint_hold)
                .unwrap_or(seconds(3)),
            nlb_hold: self.read("--nlb-hold", &settings.nlb_hold, parse_duration).unwrap_or(seconds(120)),
            maintenance_lead: self
                .read("--maintenance-lead", &settings.maintenance_lead, parse_timeout)
                .unwrap_or(seconds(900)),
            on_rebalance: self
                .read("--on-rebalance", &settings.on_rebalance, |text| choose(text, &on_rebalance))
                .unwrap_or(OnRebalance::Ignore),
            max_rebalancing: self
                .read("--max-rebalancing", &settings.max_rebalancing, Amount::parse_part)
                .or(Some(Amount::Percent(10))),
            assist: self.read("--assist", &settings.assist, parse_switch).unwrap_or(true),
            consul_buffer: Some(
                self.read("--consul-buffer", &settings.consul_buffer, parse_duration).unwrap_or(seconds(5)),
            )
            .filter(|_| has_consul),
            target_groups,
            in_place_of_agent: false,
        }
    }

    fn logging(&mut self, settings: &LogSettings) -> Logging {
        let formats = [("text", false), ("json", true)];
        let levels = [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
        Logging {
            as_json: self.read("--log-format", &settings.log_format, |text| choose(text, &formats)).unwrap_or(false),
            level: self.read("--log-level", &settings.log_level, |text| choose(text, &levels)).unwrap_or(Level::INFO),
        }
    }

    fn finish<T>(self, config: T) -> Result<T, Vec<String>> {
        if self.mistakes.is_empty() { Ok(config) } else { Err(self.mistakes) }
    }

    /// These values are secrets, so no mistake quotes them.
    fn webhook(&mut self, agent: &AgentSettings) -> Option<Webhook> {
        self.refuse_quotes("--webhook-url", given(&agent.webhook_url));
        self.refuse_quotes("--webhook-template", given(&agent.webhook_template));
        agent.webhook_header.iter().for_each(|lines| self.refuse_quotes("--webhook-header", Some(lines)));
        let template = given(&agent.webhook_template).map(str::to_owned);
        if let Some(Err(error)) = template.as_deref().map(try_template) {
            self.mistake("--webhook-template", error);
        }
        let mut headers = HeaderMap::new();
        for line in agent.webhook_header.iter().flat_map(|lines| lines.lines()).filter(|line| !line.trim().is_empty()) {
            match parse_header(line) {
                Some((name, value)) => drop(headers.append(name, value)),
                None => self.mistake("--webhook-header", "a header is not of the form NAME: VALUE"),
            }
        }
        let Some(url) = given(&agent.webhook_url) else {
            if template.is_some() || !headers.is_empty() {
                self.mistake("--webhook-url", "missing, though a template or a header is set");
            }
            return None;
        };
        let webhook = parse_url(url)
            .and_then(|url| Webhook::new(url, headers, template).map_err(|error| format!("unusable: {error:#}")));
        webhook.map_err(|why| self.mistake("--webhook-url", why)).ok()
    }
}

pub fn read_access(flags: &ClusterFlags) -> Result<Access, Vec<String>> {
    let mut reader = Reader::default();
    let namespace = reader.read("--namespace", &flags.namespace, parse_name);
    // An empty context, as from a variable that is not set, must not turn into the current one.
    let context = flags.context.as_deref().map(|context| context.trim().to_owned());
    reader.finish(Access { kubeconfig: flags.kubeconfig.clone(), context, namespace })
}

pub fn bad_settings(mistakes: Vec<String>) -> Mistake {
    Mistake(format!("bad settings:\n  {}", mistakes.join("\n  ")))
}

impl Config {
    pub fn from_environment(settings: &Settings, agent: &AgentSettings) -> Result<Self, Mistake> {
        Self::read(settings, agent, |name| std::env::var(name).ok()).map_err(bad_settings)
    }

    /// `variable` reads the environment.
    pub fn read(
        settings: &Settings,
        agent: &AgentSettings,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, Vec<String>> {
        let mut reader = Reader::default();
        FOREIGN_VARIABLES.iter().for_each(|name| reader.refuse_quotes(name, variable(name).as_deref()));
        let modes = [("ipv4", "http://169.254.169.254"), ("ipv6", "http://[fd00:ec2::254]")];
        let default_endpoint =
            reader.read(IMDS_MODE, &variable(IMDS_MODE), |text| choose(text, &modes)).unwrap_or(modes[0].1);
        let consul = Connection::from_environment(&variable)
            .map_err(|error| reader.mistakes.push(format!("{error:#}")))
            .ok()
            .flatten();
        let config = Self {
            policy: reader.policy(settings, consul.is_some()),
            consul: consul.map(|connection| Arc::new(Consul::new(connection))),
            node_name: reader.read("--node-name", &settings.node_name, parse_name),
            cluster_name: reader.read("--cluster-name", &agent.cluster_name, |name| Ok(name.to_owned())),
            flags: shared::given(settings),
            imds_endpoint: reader
                .read(IMDS_ENDPOINT, &variable(IMDS_ENDPOINT), parse_url)
                .map_or(default_endpoint.into(), String::from),
            listen: reader.read("--listen", &agent.listen, parse_listen).unwrap_or(([127, 0, 0, 1], 9742).into()),
            dry_run: reader.read("--dry-run", &agent.dry_run, parse_switch).unwrap_or(false),
            logging: reader.logging(&agent.log),
            shutdown_timeout: reader
                .read("--shutdown-timeout", &agent.shutdown_timeout, parse_timeout)
                .unwrap_or(seconds(120)),
            recheck_interval: reader
                .read("--recheck-interval", &agent.recheck_interval, parse_timeout)
                .unwrap_or(seconds(30 * 60)),
            under_systemd: variable("NOTIFY_SOCKET").is_some(),
            webhook: reader.webhook(agent),
        };
        reader.finish(config)
    }
}

impl GateConfig {
    pub fn read(settings: &GateSettings) -> Result<Self, Vec<String>> {
        let mut reader = Reader::default();
        let listen = reader.read("--admission-listen", &settings.admission_listen, parse_listen);
        let config =
            Self { listen: listen.unwrap_or(([0, 0, 0, 0], 9443).into()), logging: reader.logging(&settings.log) };
        reader.finish(config)
    }
}

fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, value)| *value);
    chosen.ok_or_else(|| format!("not one of {}", choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")))
}

/// Zero could mean "at once" or "never", and the wrong guess would delete every pod.
fn parse_timeout(text: &str) -> Result<Duration, String> {
    parse_duration(text).and_then(|duration| {
        if duration.is_zero() { Err("zero; leave it out for the default".into()) } else { Ok(duration) }
    })
}

/// The kubelet lowers the case of a host's name, and so does this.
pub fn parse_name(text: &str) -> Result<String, String> {
    let name = text.trim().strip_prefix("node/").unwrap_or(text.trim()).to_ascii_lowercase();
    if names::is_valid(&name) { Ok(name) } else { Err("not a Kubernetes name".into()) }
}

fn parse_url(text: &str) -> Result<Url, String> {
    Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| "not an http or https URL".into())
}

fn parse_queue_url(text: &str) -> Result<String, String> {
    let url = parse_url(text).ok().filter(|url| url.path().trim_matches('/').contains('/'));
    let url = url.ok_or("not a queue's URL, such as https://sqs.REGION.amazonaws.com/ACCOUNT/NAME")?;
    match url.as_str().trim_end_matches('/') {
        url if url.ends_with(".fifo") => Err("a FIFO queue, which lifecycle hooks cannot send to".into()),
        url => Ok(url.to_owned()),
    }
}

fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.replace("localhost:", "127.0.0.1:") };
    text.parse().map_err(|_| "not an address and a port, such as 0.0.0.0:9742".into())
}

fn parse_header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    let mut value: HeaderValue = value.trim().parse().ok()?;
    value.set_sensitive(true);
    Some((name.trim().parse().ok()?, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_metadata_address_follows_the_standard_variables() {
        let endpoint = |set: &[(&str, &str)]| {
            let variable =
                |name: &str| set.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string());
            Config::read(&Settings::default(), &AgentSettings::default(), variable).ok().unwrap().imds_endpoint
        };
        assert_eq!(endpoint(&[]), "http://169.254.169.254");
        assert_eq!(endpoint(&[(IMDS_MODE, "IPv6")]), "http://[fd00:ec2::254]");
        assert_eq!(endpoint(&[(IMDS_MODE, "IPv6"), (IMDS_ENDPOINT, "http://127.0.0.1:1")]), "http://127.0.0.1:1/");
    }

    #[test]
    fn a_value_in_quotes_is_refused_by_name() {
        let settings = Settings {
            lifecycle_hook: Some("\"lastcall*\"".into()),
            target_group: vec!["'a".into(), "b'".into()],
            drain_timeout: Some("\"5m\"\r".into()),
            ..Settings::default()
        };
        let variable = |name: &str| (name == "AWS_SECRET_ACCESS_KEY").then(|| "\"secret\"".to_owned());
        let mistakes = Config::read(&settings, &AgentSettings::default(), variable).err().unwrap();
        assert!(mistakes.len() == 5 && mistakes.iter().all(|mistake| mistake.contains("in quotes")), "{mistakes:?}");
        assert!(!mistakes.concat().contains("secret"));
    }

    #[test]
    fn values_from_a_windows_file_read_the_same() {
        let text = |value: &str| Some(value.to_owned());
        let settings = Settings {
            node_name: text("IP-10-0-0-1\r"),
            on_rebalance: text(" Cordon\r"),
            drain_timeout: text("\r"),
            target_group: vec![" b".into(), "a\r".into(), String::new()],
            ..Settings::default()
        };
        let config = Config::read(&settings, &AgentSettings::default(), |_| None).ok().unwrap();
        assert_eq!(config.node_name.as_deref(), Some("ip-10-0-0-1"));
        assert_eq!((config.policy.on_rebalance, config.policy.drain_timeout), (OnRebalance::Cordon, None));
        assert_eq!(config.policy.target_groups, ["a", "b"]);
    }
}
