//! The command line. Settings are taken as text, so that `config` can name every mistake at once.

use std::path::PathBuf;
use std::time::Duration;

use crate::model::Amount;
use crate::model::time::parse_duration;
use clap::{Args, Parser, Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};

const EXIT_CODES: &str = "\
Exit codes:
  0   all is well
  1   a check failed, or a drain is blocked or did not finish
  2   a mistake in the command line or the settings
  3   Kubernetes or AWS could not be asked";

/// Drains a Kubernetes node on EC2 before AWS takes it away, without dropping requests.
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = EXIT_CODES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub cluster: ClusterFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// The kubeconfig file [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// lastcall's own namespace [default: a command finds it; the agent and the gate use their client's]
    #[arg(long, short = 'n', global = true, env = "LASTCALL_NAMESPACE", value_name = "NAME")]
    pub namespace: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the agent on this node
    #[command(
        after_help = "Examples:\n  lastcall run\n  lastcall run --dry-run --log-format json\n  lastcall run --queue-url https://sqs.eu-west-1.amazonaws.com/111122223333/lastcall"
    )]
    Run {
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        agent: AgentSettings,
    },
    /// Run the admission webhook that holds other drainers' evictions until the pods have moved
    #[command(after_help = "Examples:\n  lastcall gate\n  lastcall gate --admission-listen [::]:9443")]
    Gate(GateSettings),
    /// Add the cluster's lifecycle hooks, IAM policy and optional queue to AWS, or remove them
    #[command(
        after_help = "Examples:\n  lastcall setup\n  lastcall setup --cluster production --queue --launch-hooks --yes\n  lastcall setup --remove"
    )]
    Setup(SetupArguments),
    /// Turn aws-node-termination-handler's Helm values into lastcall's, and name what differs
    #[command(
        after_help = "Examples:\n  lastcall migrate old-values.yaml > values.yaml\n  helm -n kube-system get values aws-node-termination-handler | lastcall migrate - > values.yaml"
    )]
    Migrate {
        /// The values file, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        output: Output,
    },
    /// Say what would go wrong in a drain anywhere in the cluster, and how to fix it; changes nothing
    #[command(
        after_help = "Examples:\n  lastcall check\n  kubectl -n lastcall exec daemonset/lastcall -- lastcall check\n  lastcall check --remote --node-name ip-10-0-1-7.ec2.internal"
    )]
    Check {
        /// Not on a node: skip IMDS. With --node-name, also check that node with your credentials
        #[arg(long)]
        remote: bool,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        settings: Settings,
    },
    /// Show what a drain of a node would do now; changes nothing
    #[command(
        after_help = "Examples:\n  lastcall plan ip-10-0-1-7.ec2.internal\n  lastcall plan ip-10-0-1-7.ec2.internal --notice spot --output json"
    )]
    #[command(mut_arg("node_name", |arg| arg.hide(true)))]
    Plan {
        node: String,
        /// The notice to plan for
        #[arg(long, value_enum, ignore_case = true, default_value_t)]
        notice: Scenario,
        #[command(flatten)]
        output: Output,
        #[command(flatten)]
        settings: Settings,
    },
    /// Print the agents' IAM policy, with its writes limited to this cluster; changes nothing
    #[command(
        after_help = "Examples:\n  lastcall iam-policy --cluster production > policy.json\n  lastcall iam-policy --cluster production --queue-url https://sqs.eu-west-1.amazonaws.com/111122223333/lastcall"
    )]
    IamPolicy {
        /// The cluster's name, as the tags of its Auto Scaling groups and load balancers have it
        #[arg(long, value_name = "NAME")]
        cluster: String,
        /// [default: the region's]
        #[arg(long, ignore_case = true, value_parser = ["aws", "aws-cn", "aws-us-gov", "aws-eusc", "aws-iso", "aws-iso-b", "aws-iso-e", "aws-iso-f"])]
        partition: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Ask nodes' agents to drain, and wait until they have
    #[command(
        after_help = "Examples:\n  lastcall drain ip-10-0-1-7.ec2.internal\n  lastcall drain --selector pool=old --max-unavailable 25% --timeout 1h\n  lastcall drain ip-10-0-1-7.ec2.internal --deadline 5m"
    )]
    Drain(DrainArguments),
    /// Withdraw a drain and undo its changes, even where the agent is gone
    #[command(after_help = "Examples:\n  lastcall undrain ip-10-0-1-7.ec2.internal\n  lastcall undrain --all")]
    Undrain {
        #[arg(value_name = "NODE", required_unless_present = "all", conflicts_with = "all")]
        nodes: Vec<String>,
        /// Every node that lastcall has changed
        #[arg(long)]
        all: bool,
        /// How long to wait for each node
        #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
        timeout: Duration,
        #[command(flatten)]
        output: Output,
    },
    /// Start no new cordon, deregistration or move, in the cluster or on some nodes, unless a deadline is near
    #[command(after_help = "Examples:\n  lastcall pause\n  lastcall pause --selector pool=web")]
    Pause {
        #[command(flatten)]
        nodes: NodeChoice,
        #[command(flatten)]
        output: Output,
    },
    /// End the pause of the cluster, or of some nodes
    #[command(
        after_help = "Examples:\n  lastcall resume\n  lastcall resume ip-10-0-1-7.ec2.internal\n  lastcall resume --all"
    )]
    Resume {
        #[command(flatten)]
        nodes: NodeChoice,
        /// The cluster's pause, and every node's
        #[arg(long, conflicts_with_all = ["names", "selector"])]
        all: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Show the cluster's agents, or all that one node's drain waits for
    #[command(
        after_help = "Examples:\n  lastcall status\n  lastcall status --all --selector pool=web\n  lastcall status ip-10-0-1-7.ec2.internal --watch"
    )]
    Status(StatusArguments),
    /// List past drains and the apps that they hurt, also of nodes that have gone
    #[command(after_help = "Examples:\n  lastcall history\n  lastcall history ip-10-0-1-7.ec2.internal --output json")]
    History {
        /// A Node's name, or an instance id
        node: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Tidy Consul's catalog
    #[command(subcommand)]
    Consul(ConsulCommand),
    /// Print a shell's completion script
    #[command(
        after_help = "Examples:\n  source <(lastcall completions bash)\n  lastcall completions fish > ~/.config/fish/completions/lastcall.fish"
    )]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct SetupArguments {
    /// The cluster's name [default: from the tags of its Nodes' Auto Scaling groups]
    #[arg(long, value_name = "NAME")]
    pub cluster: Option<String>,
    /// Also create an SQS queue, and the EventBridge rules that feed it
    #[arg(long, conflicts_with = "queue_url")]
    pub queue: bool,
    /// Use a queue that you have already; it is only named in the IAM policy and the Helm values
    #[arg(long, value_name = "URL")]
    pub queue_url: Option<String>,
    /// Also add launch hooks, so that an instance refresh waits for each new Node to be Ready
    #[arg(long)]
    pub launch_hooks: bool,
    /// Existing termination hooks that the agents will complete [default: the agents' setting, or lastcall*]
    #[arg(long, value_name = "GLOB")]
    pub lifecycle_hook: Option<String>,
    /// Search only these load balancers, by name or ARN; repeat it or use commas [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub target_group: Vec<String>,
    /// Delete what setup has made for this cluster
    #[arg(long, conflicts_with_all = ["queue_url", "lifecycle_hook", "target_group", "queue", "launch_hooks"])]
    pub remove: bool,
    /// For a cluster that has been deleted: remove in this region, without asking Kubernetes
    #[arg(long, value_name = "NAME", requires_all = ["remove", "cluster"])]
    pub region: Option<String>,
    /// Do not try the rights first; a missing one then stops the run partway
    #[arg(long)]
    pub skip_rights_check: bool,
    /// Show the changes and try the rights for them, but make none
    #[arg(long)]
    pub dry_run: bool,
    /// Make the changes without asking
    #[arg(long, short = 'y')]
    pub yes: bool,
    #[command(flatten)]
    pub output: Output,
}

impl SetupArguments {
    pub fn settings(&self) -> Settings {
        Settings {
            queue_url: self.queue_url.clone(),
            lifecycle_hook: self.lifecycle_hook.clone(),
            target_group: self.target_group.clone(),
            ..Settings::default()
        }
    }
}

#[derive(Args)]
pub struct NodeChoice {
    #[arg(value_name = "NODE", conflicts_with = "selector")]
    pub names: Vec<String>,
    /// The nodes that match this label selector
    #[arg(long, short = 'l', value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub selector: Option<String>,
}

impl NodeChoice {
    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.selector.is_none()
    }
}

#[derive(Args)]
#[command(mut_arg("names", |arg| arg.required_unless_present("selector")))]
pub struct DrainArguments {
    #[command(flatten)]
    pub nodes: NodeChoice,
    /// How many of the nodes drain at a time: a number or a percentage
    #[arg(long, value_name = "N|%", default_value = "1", value_parser = Amount::parse_part)]
    pub max_unavailable: Amount,
    /// How long to wait for each node
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = parse_duration)]
    pub timeout: Duration,
    /// End each drain in this long, deleting the pods that have not moved by then; AWS's own deadline still holds
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse_duration)]
    pub deadline: Option<Duration>,
    /// Set the deadline without asking
    #[arg(long, short = 'y')]
    pub yes: bool,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct StatusArguments {
    #[arg(conflicts_with = "selector")]
    pub node: Option<String>,
    /// Only the nodes that match this label selector
    #[arg(long, short = 'l')]
    pub selector: Option<String>,
    /// List idle nodes too
    #[arg(long)]
    pub all: bool,
    /// Print again at each change, until the Node has gone
    #[arg(long, short = 'w')]
    pub watch: bool,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Subcommand)]
pub enum ConsulCommand {
    /// List the virtual nodes that have no services, and remove them with --yes
    #[command(
        after_help = "Examples:\n  lastcall consul prune\n  CONSUL_HTTP_ADDR=127.0.0.1:8500 lastcall consul prune --yes"
    )]
    Prune {
        /// Remove them
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// How to print the result
    #[arg(long = "output", short = 'o', value_enum, ignore_case = true, default_value_t)]
    pub format: Format,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Scenario {
    /// `lastcall drain`: no deadline
    #[default]
    Requested,
    /// A spot interruption: two minutes
    Spot,
}

/// The settings that shape a drain.
#[derive(Args, Default, Serialize, Deserialize)]
#[command(next_help_heading = "Settings")]
#[serde(default, rename_all = "kebab-case")]
pub struct Settings {
    /// This instance's Node [default: found by its provider id]
    #[arg(long, env = "LASTCALL_NODE_NAME", value_name = "NAME")]
    #[serde(skip)]
    pub node_name: Option<String>,
    /// The SQS queue that carries the cluster's notices [default: IMDS alone]
    #[arg(long, env = "LASTCALL_QUEUE_URL", value_name = "URL")]
    pub queue_url: Option<String>,
    /// The termination hooks to complete [default: lastcall*]
    #[arg(long, env = "LASTCALL_LIFECYCLE_HOOK", value_name = "GLOB")]
    pub lifecycle_hook: Option<String>,
    /// The launch hooks to complete once the Node is Ready [default: lastcall-launch*]
    #[arg(long, env = "LASTCALL_LAUNCH_HOOK", value_name = "GLOB")]
    pub launch_hook: Option<String>,
    /// The deadline of a drain under our hook [default: the hook's global timeout]
    #[arg(long, env = "LASTCALL_DRAIN_TIMEOUT", value_name = "DURATION", allow_hyphen_values = true)]
    pub drain_timeout: Option<String>,
    /// How long to wait for a replacement pod before falling back to eviction [default: 5m]
    #[arg(long, env = "LASTCALL_SURGE_TIMEOUT", value_name = "DURATION", allow_hyphen_values = true)]
    pub surge_timeout: Option<String>,
    /// Replicas kept ready where there is no PodDisruptionBudget and no evacuation [default: 50%]
    #[arg(long, env = "LASTCALL_MIN_AVAILABLE", value_name = "N|%", allow_hyphen_values = true)]
    pub min_available: Option<String>,
    /// How long a pod is out of its Services' endpoints before it is told to stop: up to 8s, or 0 for not at all [default: 3s]
    #[arg(long, env = "LASTCALL_ENDPOINT_HOLD", value_name = "DURATION", allow_hyphen_values = true)]
    pub endpoint_hold: Option<String>,
    /// Search only these load balancers, by name or ARN; repeat it or use commas [default: all in the VPC]
    #[arg(long, env = "LASTCALL_TARGET_GROUP", value_name = "NAME", value_delimiter = ',')]
    pub target_group: Vec<String>,
    /// The least time to wait after leaving a network load balancer [default: 2m]
    #[arg(long, env = "LASTCALL_NLB_HOLD", value_name = "DURATION", allow_hyphen_values = true)]
    pub nlb_hold: Option<String>,
    /// How long before scheduled maintenance to drain [default: 15m]
    #[arg(long, env = "LASTCALL_MAINTENANCE_LEAD", value_name = "DURATION", allow_hyphen_values = true)]
    pub maintenance_lead: Option<String>,
    /// On a rebalance recommendation: ignore, cordon or drain [default: ignore]
    #[arg(long, env = "LASTCALL_ON_REBALANCE", value_name = "ACTION")]
    pub on_rebalance: Option<String>,
    /// How many nodes may drain on a rebalance recommendation at once; at least one may [default: 10%]
    #[arg(long, env = "LASTCALL_MAX_REBALANCING", value_name = "N|%", allow_hyphen_values = true)]
    pub max_rebalancing: Option<String>,
    /// Move pods for autoscalers and other drainers, and let the gate hold their evictions [default: true]
    #[arg(long, env = "LASTCALL_ASSIST", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub assist: Option<String>,
    /// With Consul, how long a pod is critical before it is told to stop [default: 5s]
    #[arg(long, env = "LASTCALL_CONSUL_BUFFER", value_name = "DURATION", allow_hyphen_values = true)]
    pub consul_buffer: Option<String>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Agent")]
pub struct AgentSettings {
    /// Where to serve /healthz, /readyz and /metrics [default: 127.0.0.1:9742]
    #[arg(long, env = "LASTCALL_LISTEN", value_name = "ADDRESS:PORT")]
    pub listen: Option<String>,
    /// Log what each drain would do, and change nothing
    #[arg(long, env = "LASTCALL_DRY_RUN", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub dry_run: Option<String>,
    #[command(flatten)]
    pub log: LogSettings,
    /// Under systemd, how long to drain when the host shuts down [default: 2m]
    #[arg(long, env = "LASTCALL_SHUTDOWN_TIMEOUT", value_name = "DURATION", allow_hyphen_values = true)]
    pub shutdown_timeout: Option<String>,
    /// How often the fleet looks for a load balancer outside its IAM policy, and an Auto Scaling group with no hook [default: 30m]
    #[arg(long, env = "LASTCALL_RECHECK_INTERVAL", value_name = "DURATION", allow_hyphen_values = true)]
    pub recheck_interval: Option<String>,
    /// Post each drain's start, trouble and end here, as JSON that Slack accepts
    #[arg(long, env = "LASTCALL_WEBHOOK_URL", value_name = "URL", hide_env_values = true)]
    pub webhook_url: Option<String>,
    /// The cluster's name in webhook messages [default: from its Auto Scaling group's tags, or else its VPC]
    #[arg(long, env = "LASTCALL_CLUSTER_NAME", value_name = "NAME")]
    pub cluster_name: Option<String>,
    /// A Jinja template for the webhook's JSON
    #[arg(long, env = "LASTCALL_WEBHOOK_TEMPLATE", value_name = "TEMPLATE", hide_env_values = true)]
    pub webhook_template: Option<String>,
    /// A header for the webhook; repeat it, or put one on each line
    #[arg(long, env = "LASTCALL_WEBHOOK_HEADER", value_name = "NAME: VALUE", hide_env_values = true)]
    pub webhook_header: Vec<String>,
}

#[derive(Args)]
pub struct GateSettings {
    /// Where to serve reviews, /healthz, /readyz and /metrics, all over HTTPS [default: :9443]
    #[arg(long, env = "LASTCALL_ADMISSION_LISTEN", value_name = "ADDRESS:PORT")]
    pub admission_listen: Option<String>,
    #[command(flatten)]
    pub log: LogSettings,
}

#[derive(Args, Default)]
pub struct LogSettings {
    /// text or json [default: text]
    #[arg(long, env = "LASTCALL_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<String>,
    /// error, warn, info or debug [default: info]
    #[arg(long, env = "LASTCALL_LOG_LEVEL", value_name = "LEVEL")]
    pub log_level: Option<String>,
}
