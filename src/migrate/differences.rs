//! The settings that lastcall has no counterpart for, and what it does instead.

use serde_json::Value;

use super::counterparts::USUAL;
use super::{Migrator, as_text, is_empty};

/// Some settings, the values at which they ask for nothing that lastcall does not do, and what to say at any other.
type Difference = (&'static [&'static str], &'static [&'static str], &'static str);

const OFF: &[&str] = &["false"];
const ON: &[&str] = &["true"];
const NONE: &[&str] = &[];

const DIFFERENCES: &[Difference] = &[
    (
        &["enableSpotInterruptionDraining", "enableScheduledEventDraining", "enableASGLifecycleDraining"],
        ON,
        "lastcall always drains on this notice.",
    ),
    (&["cordonOnly"], OFF, "lastcall always moves the pods too. dryRun is the only way to leave them."),
    (&["taintNode", "taintEffect", "enableOutOfServiceTaint"], OFF, "lastcall cordons the node, and adds no taint."),
    (&["excludeFromLoadBalancers"], ON, "lastcall always sets the exclusion label, and deregisters the node itself."),
    (&["deleteLocalData"], ON, "lastcall always moves pods that have emptyDir volumes."),
    (&["ignoreDaemonSets"], ON, "lastcall never evicts a DaemonSet's pod."),
    (&["podTerminationGracePeriod", "gracePeriod"], &["-1"], "Each pod gets its own grace period."),
    (
        &["completeLifecycleActionDelaySeconds"],
        &["-1", "0"],
        "lastcall waits for the load balancers and the volumes themselves. See nlbHold.",
    ),
    (&["heartbeatInterval"], NONE, "lastcall always sends heartbeats, at a third of the hook's heartbeat timeout."),
    (
        &["checkTagBeforeDraining", "checkASGTagBeforeDraining", "managedTag", "managedAsgTag"],
        OFF,
        "lastcall drains every node that runs its agent, whatever its tags. nodeSelector chooses the nodes.",
    ),
    (&["emitKubernetesEvents"], ON, "lastcall always records Events."),
    (&["kubernetesEventsExtraAnnotations"], NONE, "lastcall's Events carry no annotations."),
    (&["useProviderId", "deleteSqsMsgIfNodeNotFound"], ON, "lastcall always does this."),
    (
        &["enablePrometheusServer", "prometheusServerPort"],
        NONE,
        "Metrics are always served, on port 9742 (port), and are named lastcall_*.",
    ),
    (
        &["enableProbesServer", "probesServerPort", "probesServerEndpoint", "probes"],
        NONE,
        "The chart has its own probes, on port 9742 (port).",
    ),
    (
        &["webhookHeaders"],
        NONE,
        "Not copied, since headers may be secret. Add them to the webhook's Secret under the key headers, one NAME: VALUE a line.",
    ),
    (
        &["webhookTemplate", "webhookTemplateConfigMapName", "webhookTemplateConfigMapKey"],
        NONE,
        "Not copied: webhook.template is in Jinja, and has other fields. Slack accepts the default.",
    ),
    (&["webhookProxy"], NONE, "Set HTTPS_PROXY and NO_PROXY in extraEnv. They apply to the agent's other calls too."),
    (
        &["awsAccessKeyID", "awsSecretAccessKey"],
        NONE,
        "Not copied, since it is a secret. The agent uses Pod Identity, IRSA or the instance profile.",
    ),
    (&["valuesFrom"], NONE, "Not read. Pipe helm get values into lastcall migrate - for the values in force."),
    (&["awsEndpoint"], NONE, "Set AWS_ENDPOINT_URL in extraEnv."),
    (&["instanceMetadataURL"], NONE, "Set AWS_EC2_METADATA_SERVICE_ENDPOINT in extraEnv."),
    (
        &["resources"],
        NONE,
        "Not copied: the chart's own suit the agent, and have no CPU limit that would slow a drain.",
    ),
    (&["image.repository", "image.tag", "image.digest"], NONE, "lastcall has its own image."),
    (
        &["nameOverride", "fullnameOverride", "namespace"],
        NONE,
        "lastcall's objects have fixed names, in the release's namespace.",
    ),
    (&["rbac"], NONE, "The chart always creates its roles, and has no PodSecurityPolicy."),
    (&["securityContext", "podSecurityContext"], NONE, "The agent runs unprivileged, as the user 65532."),
    (&["targetNodeOs"], &["linux"], "lastcall runs only on Linux. Keep the old handler for Windows nodes."),
    (
        &[
            "windowsAffinity",
            "windowsDnsPolicy",
            "windowsNodeSelector",
            "windowsPodAnnotations",
            "windowsPodLabels",
            "windowsTolerations",
            "windowsUpdateStrategy",
        ],
        &["ClusterFirst"],
        "lastcall runs only on Linux.",
    ),
    (
        &["linuxDnsPolicy", "dnsPolicy", "dnsConfig"],
        NONE,
        "The agent uses the node's resolver, unless you set dnsPolicy.",
    ),
    (
        &["workers", "replicas", "strategy", "podDisruptionBudget", "topologySpreadConstraints", "imdsEventController"],
        NONE,
        "Each node's agent drains its own node, so there is no controller to size or to place.",
    ),
    (
        &[
            "logFormatVersion",
            "metadataTries",
            "nodeSelectorTermsArch",
            "nodeSelectorTermsOs",
            "podMonitor.namespace",
            "podMonitor.sampleLimit",
            "procUptimeFile",
            "serviceMonitor.namespace",
            "serviceMonitor.sampleLimit",
            "sqsMsgVisibilityTimeoutSec",
            "terminationGracePeriodSeconds",
            "useAPIServerCache",
        ],
        NONE,
        "lastcall has no such setting.",
    ),
];

pub fn is_known(setting: &str) -> bool {
    DIFFERENCES.iter().any(|(settings, ..)| settings.contains(&setting))
}

impl Migrator {
    pub(super) fn name_differences(&mut self) {
        for (settings, alike, text) in DIFFERENCES {
            let mut differing = Vec::new();
            for setting in *settings {
                let is_given = self.old.contains_key(*setting);
                match self.take(setting) {
                    Some(value) if !alike.iter().any(|it| it.eq_ignore_ascii_case(&as_text(&value))) => {
                        differing.push(*setting)
                    }
                    _ => self.result.unused.extend(is_given.then(|| (*setting).to_owned())),
                }
            }
            if !differing.is_empty() {
                self.note(&differing.join(", "), *text);
            }
        }
        for (setting, value) in std::mem::take(&mut self.old) {
            let unknown = match value {
                Value::Object(fields) if USUAL.contains(&setting.as_str()) => fields
                    .iter()
                    .filter(|(_, value)| !is_empty(value))
                    .map(|(key, _)| format!("{setting}.{key}"))
                    .collect(),
                value => Vec::from_iter((!is_empty(&value)).then_some(setting)),
            };
            unknown
                .iter()
                .for_each(|setting| self.note(setting, "Left out: lastcall knows no such setting of that chart."));
        }
    }
}
