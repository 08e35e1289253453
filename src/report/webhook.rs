//! Posts Events as JSON. The URL is a secret, so no error may carry it.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use reqwest::Url;
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use serde_json::{Value, json};

use crate::model::notice::{Cause, names_of};
use crate::model::time::{Time, seconds};
use crate::model::{Event, Harm, Location, Reason, Report};

const TIMEOUT: Duration = seconds(5);

pub struct Webhook {
    http: reqwest::Client,
    url: Url,
    template: Option<String>,
}

impl Webhook {
    pub fn new(url: Url, headers: HeaderMap, template: Option<String>) -> Result<Self> {
        let client = reqwest::Client::builder()
            .timeout(TIMEOUT)
            .user_agent(crate::model::names::USER_AGENT)
            .default_headers(headers);
        // A redirect would carry the headers' secrets to another host.
        Ok(Self { http: client.redirect(reqwest::redirect::Policy::none()).build()?, url, template })
    }

    pub async fn post(&self, cluster: &str, instance: &str, node: Option<&str>, event: &Event) -> Result<()> {
        let fields = fields(cluster, instance, node, event);
        let body =
            self.template.as_ref().map_or_else(|| Ok(fields.to_string()), |template| render(template, &fields))?;
        let request = self.http.post(self.url.clone()).header(CONTENT_TYPE, "application/json").body(body);
        let response =
            request.send().await.map_err(|error| anyhow!("{}", anyhow!(error.without_url()).root_cause()))?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        Ok(())
    }
}

fn fields(cluster: &str, instance: &str, node: Option<&str>, event: &Event) -> Value {
    let pod = event.pod.as_ref().map(ToString::to_string);
    let about = pod.as_ref().map(|pod| format!("pod {pod}: ")).unwrap_or_default();
    let (Location { pool, zone, .. }, cause) = (&event.location, names_of(&event.causes));
    let known = [("cluster", cluster), ("pool", pool), ("zone", zone), ("cause", &cause)]
        .into_iter()
        .filter(|(_, value)| !value.is_empty());
    let context: String = known.map(|(name, value)| format!(", {name} {value}")).collect();
    let text = format!("{} ({instance}{context}): {about}{}", node.unwrap_or("no Node"), event.message);
    json!({
        // Slack would otherwise read `<!channel>` in a name as a mention.
        "text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
        "mrkdwn": false,
        "reason": event.reason,
        "level": if event.is_warning() { "warning" } else { "info" },
        "node": node.unwrap_or_default(),
        "instance": instance,
        "cluster": cluster,
        "pool": pool,
        "zone": zone,
        "cause": cause,
        "pod": pod.unwrap_or_default(),
        "message": event.message,
        "time": Time::now().to_string(),
        "report": event.report,
    })
}

/// Each value is escaped for the inside of a JSON string, unless `tojson` has made JSON of it.
fn render(template: &str, fields: &Value) -> Result<String> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    environment.set_formatter(|output, _, value| {
        let (text, quoted) = (value.to_string(), json!(value.to_string()).to_string());
        Ok(output.write_str(if value.is_safe() { &text } else { &quoted[1..quoted.len() - 1] })?)
    });
    let body = environment.render_str(template, Serde(fields))?;
    serde_json::from_str::<serde::de::IgnoredAny>(&body).map_err(|error| anyhow!("it does not give JSON: {error}"))?;
    Ok(body)
}

/// Tries a template on an Event with a report, and on one without.
pub fn try_template(template: &str) -> Result<()> {
    let report = Report {
        causes: [Cause::Spot].into(),
        complete: true,
        seconds: 1.0,
        cordon_seconds: Some(1.0),
        pods_seconds: Some(1.0),
        balancers_seconds: Some(1.0),
        pods: Default::default(),
        targets: 1,
        hurt: vec![Harm::default()],
    };
    for event in [
        Event::new(Reason::DrainStarted, "started"),
        Event { report: Some(report.into()), ..Event::new(Reason::Drained, "drained") },
    ] {
        render(template, &fields("cluster", "i-0", Some("node"), &event))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "\", \"channel\": \"x <!channel> {{ node }}\\\n";

    #[test]
    fn a_message_stays_text_in_a_template() {
        let fields = fields("cluster", "i-0", Some("a"), &Event::new(Reason::Blocked, HOSTILE));
        let body =
            render(r#"{"inside": "{{ node }}: {{ message }}", "whole": {{ message | tojson }}}"#, &fields).unwrap();
        assert_eq!(
            serde_json::from_str::<Value>(&body).unwrap(),
            json!({"inside": format!("a: {HOSTILE}"), "whole": HOSTILE})
        );
    }

    #[test]
    fn a_message_cannot_mention_a_slack_channel() {
        let fields = fields("cluster", "i-0", Some("a"), &Event::new(Reason::Blocked, HOSTILE));
        assert!(fields["text"].as_str().unwrap().contains("&lt;!channel&gt;"));
    }

    #[test]
    fn a_bad_template_is_found_before_it_is_needed() {
        for template in [r#"{"a": {{ message }}}"#, r#"{"a": "{{ mesage }}"}"#, "{{", r#"{"a": {{ report.seconds }}}"#]
        {
            assert!(try_template(template).is_err(), "{template}");
        }
        try_template(r#"{"a": "{% if report %}{{ report.seconds }}{% endif %}"}"#).unwrap();
    }
}
