//! The settings that lastcall's chart has too.

use serde_json::{Map, Value, json};

use super::secrets::{is_plain_annotation, is_plain_label, is_plain_variable};
use super::{Migrator, as_text};
use crate::model::time::parse_duration;

/// No other chart has these.
pub const DISTINCTIVE: &[&str] = &[
    "checkASGTagBeforeDraining",
    "checkTagBeforeDraining",
    "completeLifecycleActionDelaySeconds",
    "cordonOnly",
    "daemonsetNodeSelector",
    "daemonsetTolerations",
    "emitKubernetesEvents",
    "enableASGLifecycleDraining",
    "enableRebalanceDraining",
    "enableRebalanceMonitoring",
    "enableScheduledEventDraining",
    "enableSpotInterruptionDraining",
    "enableSqsTerminationDraining",
    "nodeTerminationGracePeriod",
    "podTerminationGracePeriod",
    "queueURL",
    "taintNode",
    "targetNodeOs",
    "webhookURLSecretName",
];
/// The others that are carried over.
pub const USUAL: &[&str] = &[
    "affinity",
    "awsRegion",
    "customLabels",
    "daemonsetAffinity",
    "daemonsetPriorityClassName",
    "dnsPolicy",
    "dryRun",
    "extraEnv",
    "heartbeatUntil",
    "image",
    "jsonLogging",
    "linuxAffinity",
    "linuxNodeSelector",
    "linuxPodAnnotations",
    "linuxPodLabels",
    "linuxTolerations",
    "linuxUpdateStrategy",
    "logLevel",
    "nodeSelector",
    "podAnnotations",
    "podLabels",
    "podMonitor",
    "priorityClassName",
    "serviceAccount",
    "serviceMonitor",
    "tolerations",
    "updateStrategy",
    "useHostNetwork",
    "webhookURL",
];
const METRICS_PORT: &str = "9742";
const WEBHOOK_SECRET: &str = "lastcall-webhook";
const DEFAULT_MAINTENANCE_LEAD: i64 = 900;

fn is_name(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}

impl Migrator {
    pub(super) fn carry_over(&mut self) {
        self.notices();
        self.timeouts();
        self.logging_and_metrics();
        self.identity();
        self.webhook();
        self.pods();
        self.variables();
    }

    fn text(&mut self, path: &str, expected: &str, is_valid: impl Fn(&str) -> bool) -> Option<String> {
        self.read(path, expected, |value| Some(as_text(value)).filter(|text| is_valid(text)))
    }

    fn choice(&mut self, from: &str, to: &str, choices: &[&'static str]) {
        let choose =
            |value: &Value| choices.iter().find(|choice| choice.eq_ignore_ascii_case(&as_text(value))).copied();
        if let Some(choice) = self.read(from, &format!("one of {}", choices.join(", ")), choose) {
            self.set(to, choice);
        }
    }

    /// Later paths win.
    fn strings(&mut self, from: &[&str], to: &str) {
        let is_plain = if to.to_lowercase().ends_with("annotations") { is_plain_annotation } else { is_plain_label };
        let mut merged = Map::new();
        for path in from {
            for (name, value) in self.read(path, "a map", |value| value.as_object().cloned()).into_iter().flatten() {
                let text = if name == "prometheus.io/port" { METRICS_PORT.to_owned() } else { as_text(&value) };
                match !is_plain(&name, &text) {
                    true => self.note(
                        &format!("{path}.{name}"),
                        format!("Left out, since it may be a secret. Add it to {to} if it is not."),
                    ),
                    false => merged.extend((!value.is_null()).then(|| (name, text.into()))),
                }
            }
        }
        if !merged.is_empty() {
            self.set(to, merged);
        }
    }

    fn notices(&mut self) {
        let is_url = |url: &str| {
            url.starts_with("http")
                && url.trim_end_matches('/').split('/').count() == 5
                && !url.contains(['@', '$', '{', '<', '?'])
        };
        if !self.is_queue_mode {
            if self.take("queueURL").is_some() {
                self.note(
                    "queueURL",
                    "Left out, since enableSqsTerminationDraining is not true in this file. See queueUrl.",
                );
            }
        } else {
            let url = self.text("queueURL", "a queue's URL; set queueUrl yourself", is_url);
            url.into_iter().for_each(|url| self.set("queueUrl", url));
            self.note(
                "enableSqsTerminationDraining",
                "lastcall is a DaemonSet on the host network, with or without a queue. The queue must serve one cluster and \
                 have no other reader; lastcall setup --queue-url lets the agents read it. lastcall completes only the hooks \
                 that match lifecycleHook and launchHook: set those values to your hooks' names, or replace the hooks with \
                 lastcall setup. A launch hook that nobody completes may end each new instance.",
            );
        }
        if let Some(region) = self.text("awsRegion", "a region's name", is_name) {
            self.set("aws.region", region);
        }
        let only_cordons = self.old.get("cordonOnly").is_some_and(|value| as_text(value) == "true");
        match (self.switch("enableRebalanceDraining"), self.switch("enableRebalanceMonitoring")) {
            (Some(true), _) if !only_cordons => {
                self.set("onRebalance", "drain");
                self.note("enableRebalanceDraining", "At most a tenth of the nodes drain on a recommendation at once (maxRebalancing).");
            }
            _ if self.is_queue_mode => self.note(
                "enableRebalanceDraining",
                "In queue mode, the old handler drained on every rebalance recommendation in its queue. lastcall ignores them, \
                 unless you set onRebalance: drain.",
            ),
            (Some(true), _) | (_, Some(true)) => self.set("onRebalance", "cordon"),
            _ => {}
        }
    }

    fn timeouts(&mut self) {
        let mut seconds =
            |path: &str| self.read(path, "a number of seconds", |value| as_text(value).parse::<i64>().ok());
        let (until, grace) = (seconds("heartbeatUntil"), seconds("nodeTerminationGracePeriod"));
        if let Some(until) = until.filter(|until| *until > 0) {
            self.set("drainTimeout", format!("{until}s"));
            self.note(
                "heartbeatUntil",
                "As drainTimeout nears, lastcall deletes the pods that are left, so that they stop in order.",
            );
        }
        if let Some(grace) = grace {
            if grace > DEFAULT_MAINTENANCE_LEAD {
                self.set("maintenanceLead", format!("{grace}s"));
            }
            self.note(
                "nodeTerminationGracePeriod",
                "A drain goes on until its hook's global timeout, or drainTimeout. Before maintenance it starts \
                 maintenanceLead ahead, which is 15 minutes by default.",
            );
        }
    }

    fn logging_and_metrics(&mut self) {
        self.choice("logLevel", "logLevel", &["error", "warn", "info", "debug"]);
        if self.switch("jsonLogging") == Some(true) {
            self.set("logFormat", "json");
            self.note("jsonLogging", "The fields have other names.");
        }
        if self.switch("dryRun") == Some(true) {
            self.set("dryRun", true);
        }
        for monitor in ["serviceMonitor", "podMonitor"] {
            if self.switch(&format!("{monitor}.create")) != Some(true) {
                self.old.remove(monitor);
                continue;
            }
            self.set("podMonitor.enabled", true);
            let is_duration = |text: &str| {
                text.ends_with(['s', 'm', 'h']) && !text.contains([' ', '.']) && parse_duration(text).is_ok()
            };
            let interval = self.text(&format!("{monitor}.interval"), "a duration such as 30s", is_duration);
            interval.into_iter().for_each(|interval| self.set("podMonitor.interval", interval));
            self.strings(&[&format!("{monitor}.labels")], "podMonitor.labels");
            self.note(monitor, "It becomes a PodMonitor in lastcall's namespace. The metrics are named lastcall_*.");
        }
    }

    fn identity(&mut self) {
        self.strings(&["serviceAccount.annotations"], "serviceAccount.annotations");
        let has_role = self.result.values["serviceAccount"]["annotations"].get("eks.amazonaws.com/role-arn").is_some();
        if has_role {
            self.note(
                "serviceAccount.annotations",
                "The role has to trust system:serviceaccount:lastcall:lastcall, and needs the policy that lastcall setup creates.",
            );
        }
        if self.take("serviceAccount.name").is_some() | (self.switch("serviceAccount.create") == Some(false)) {
            self.note(
                "serviceAccount",
                "The chart always creates the service account lastcall. Give that one its AWS role.",
            );
        }
        self.choice("image.pullPolicy", "image.pullPolicy", &["Always", "IfNotPresent", "Never"]);
        let names = |secrets: &Value| {
            let name = |secret: &Value| {
                Some(json!({"name": secret.as_str().or(secret["name"].as_str()).filter(|it| is_name(it))?}))
            };
            secrets.as_array()?.iter().map(name).collect::<Option<Vec<Value>>>()
        };
        if let Some(secrets) = self.read("image.pullSecrets", "a list of Secrets' names", names) {
            self.set("imagePullSecrets", secrets);
            self.note("image.pullSecrets", "These Secrets have to exist in lastcall's namespace.");
        }
    }

    fn webhook(&mut self) {
        let set: Vec<&str> =
            ["webhookURL", "webhookURLSecretName"].into_iter().filter(|key| self.take(key).is_some()).collect();
        for setting in set {
            self.set("webhook.secretName", WEBHOOK_SECRET);
            self.note(
                setting,
                format!(
                    "The URL is a secret, so it is not copied. The agents do not start until you store it under the key url: \
                     kubectl -n lastcall create secret generic {WEBHOOK_SECRET} --from-literal=url=URL"
                ),
            );
        }
    }

    fn pods(&mut self) {
        self.strings(&["customLabels"], "commonLabels");
        self.strings(&["podLabels", "linuxPodLabels"], "podLabels");
        self.strings(&["podAnnotations", "linuxPodAnnotations"], "podAnnotations");
        let (uses_host_network, class) = (self.switch("useHostNetwork"), self.take("priorityClassName"));
        let daemon_set_class = self.text("daemonsetPriorityClassName", "a name", is_name);
        let placement = [
            ("nodeSelector", ["linuxNodeSelector", "nodeSelector", "daemonsetNodeSelector"]),
            ("tolerations", ["linuxTolerations", "tolerations", "daemonsetTolerations"]),
            ("affinity", ["linuxAffinity", "affinity", "daemonsetAffinity"]),
            ("updateStrategy", ["linuxUpdateStrategy", "updateStrategy", "updateStrategy"]),
        ];
        for (to, paths) in placement {
            let set = Vec::from_iter(paths.into_iter().filter_map(|path| Some((path, self.take(path)?))));
            // The first that is set wins whole, and queue mode reads only the plain one.
            match set.into_iter().find(|(path, _)| !self.is_queue_mode || *path == to && to != "updateStrategy") {
                Some((path, _)) if self.is_queue_mode => self.note(
                    path,
                    format!("Left out: it placed a Deployment, and lastcall's agent has to run on every node. See gate.{to}."),
                ),
                Some((path, value)) => self.place(path, to, value),
                None => {}
            }
        }
        if class.is_some_and(|class| !as_text(&class).starts_with("system-")) {
            self.note(
                "priorityClassName",
                "Left out: the agent is system-node-critical, so that it runs to the node's end.",
            );
        }
        if !self.is_queue_mode {
            daemon_set_class.into_iter().for_each(|class| self.set("priorityClassName", class));
            uses_host_network.filter(|uses| !uses).into_iter().for_each(|uses| self.set("hostNetwork", uses));
            self.choice("dnsPolicy", "dnsPolicy", &["Default", "ClusterFirst", "ClusterFirstWithHostNet"]);
        }
    }

    fn place(&mut self, path: &str, to: &str, value: Value) {
        let term = "/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
        let not_fargate = json!([{"matchExpressions": [{"key": "eks.amazonaws.com/compute-type", "operator": "NotIn", "values": ["fargate"]}]}]);
        match (to, &value) {
            // lastcall's own defaults say the same.
            ("affinity", Value::Object(kinds)) if kinds.len() == 1 && value.pointer(term) == Some(&not_fargate) => {
                return;
            }
            ("tolerations", _) if value == json!([{"operator": "Exists"}]) => return,
            ("updateStrategy", Value::Object(_)) => return self.set(to, value),
            ("nodeSelector", Value::Object(labels)) => {
                self.set(to, Value::from_iter(labels.iter().map(|(name, value)| (name.clone(), as_text(value)))));
            }
            ("tolerations", Value::Array(_)) | ("affinity", Value::Object(_)) => self.set(to, value),
            _ => return self.note(path, "Left out, since it does not have the form that Kubernetes expects."),
        }
        self.note(
            path,
            "Copied. A node that it leaves out gets no agent, and so no drain at scale-in or by another tool.",
        );
    }

    fn variables(&mut self) {
        let mut kept = Vec::new();
        for variable in self.read("extraEnv", "a list", |value| value.as_array().cloned()).into_iter().flatten() {
            let name = variable["name"].as_str().unwrap_or_default();
            let is_agents = name.starts_with("AWS_") || is_plain_variable(name, "");
            match (variable.get("value").map(as_text), variable.get("valueFrom")) {
                (None, Some(source @ Value::Object(_))) if is_agents => {
                    kept.push(json!({"name": name, "valueFrom": source}))
                }
                (Some(value), _) if is_plain_variable(name, &value) => kept.push(json!({"name": name, "value": value})),
                _ => self.note(
                    &format!("extraEnv.{name}"),
                    "Left out, since lastcall does not read it or it may be a secret.",
                ),
            }
        }
        if kept.iter().any(|variable| variable.get("valueFrom").is_some()) {
            self.note("extraEnv", "The Secrets and ConfigMaps that it names have to exist in lastcall's namespace.");
        }
        if !kept.is_empty() {
            self.set("extraEnv", kept);
        }
    }
}
