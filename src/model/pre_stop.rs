//! How long a `preStop` command is known to keep its container running.

use std::time::Duration;

use super::time::parse_duration;

/// The sleep that the command begins with. Anything else may stop the server at once, as ingress-nginx's hook does.
pub fn leading_sleep(command: &[String]) -> Option<Duration> {
    let words: Vec<&str> = match command {
        [shell, option, script, ..] if matches!(program(shell), "sh" | "bash" | "ash" | "dash") && option == "-c" => {
            script.trim_start().split([';', '\n']).next()?.split("&&").next()?.split_whitespace().collect()
        }
        _ => command.iter().map(String::as_str).collect(),
    };
    match words[..] {
        [sleep, time] if program(sleep) == "sleep" => {
            parse_duration(time).or_else(|_| parse_duration(&format!("{time}s"))).ok()
        }
        _ => None,
    }
}

fn program(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sleep_that_comes_first_counts() {
        let cases: [(&[&str], Option<f64>); 10] = [
            (&["sleep", "20"], Some(20.0)),
            (&["/bin/sleep", "1m"], Some(60.0)),
            (&["/bin/sh", "-c", "sleep 2.5"], Some(2.5)),
            (&["bash", "-c", "\n  sleep 30s && /wait-shutdown"], Some(30.0)),
            (&["sh", "-c", "sleep 5; nginx -s quit"], Some(5.0)),
            (&["/wait-shutdown"], None),
            (&["sh", "-c", "nginx -s quit; sleep 30"], None),
            (&["sh", "-c", "sleep 30 & kill 1"], None),
            (&["sh", "-c", "sleep $DELAY"], None),
            (&[], None),
        ];
        for (command, expected) in cases {
            let command: Vec<String> = command.iter().map(ToString::to_string).collect();
            assert_eq!(leading_sleep(&command).map(|sleep| sleep.as_secs_f64()), expected, "{command:?}");
        }
    }
}
