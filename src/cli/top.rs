use super::interrupts::Interrupts;
use super::output::{Output, count};
use super::table::Table as PlainTable;
use super::target::Target;
use super::time;
use anyhow::Result;
use hotfix::live::PatchState;
use hotfix::probe::{Sampler, ThreadVitals, Vitals};
use hotfix::text::Plain;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Block, Paragraph, Row, Sparkline, Table};
use ratatui::{DefaultTerminal, Frame};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

/// The first sample comes after this long, and no two are closer.
const SOON: Duration = Duration::from_millis(200);
const HISTORY: usize = 500;
const HEADINGS: [&str; 6] = ["TID", "CPU", "USER", "SYSTEM", "STATE", "NAME"];

/// Show a process's threads, CPU, memory, patches and probes, live
///
/// It never stops the process. The arrow and page keys scroll, and q ends it. Where the output is not a terminal, it
/// prints one sample, or as many as --count says.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix top --match shop
  hotfix top --match shop --json -n 10")]
pub struct Arguments {
    /// The time between samples
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = time::parse)]
    interval: Duration,
    /// Print this many samples, and draw no screen
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    target: Target,
}

pub fn run(Arguments { interval, count, target }: Arguments, output: Output) -> Result<()> {
    let (mut sampler, interval) = (Sampler::new(&target.observed().one()?)?, interval.max(SOON));
    if output.json || count.is_some() || !std::io::stdout().is_terminal() || !std::io::stdin().is_terminal() {
        return (0..count.unwrap_or(1)).try_for_each(|index| {
            std::thread::sleep(if index == 0 { SOON } else { interval });
            let vitals = sampler.sample()?;
            output.result(&vitals, plain(&vitals))
        });
    }
    let interrupts = Interrupts::hold()?;
    let shown = ratatui::try_init().map_err(Into::into).and_then(|it| show(it, sampler, interval, &interrupts));
    ratatui::restore();
    shown
}

fn show(
    mut terminal: DefaultTerminal,
    mut sampler: Sampler,
    interval: Duration,
    interrupts: &Interrupts,
) -> Result<()> {
    std::thread::sleep(SOON);
    let (mut vitals, mut due) = (sampler.sample()?, Instant::now() + interval);
    let (mut history, mut scroll) = (vec![vitals.cpu_percent as u64], 0_usize);
    while !interrupts.wait(Duration::ZERO) {
        let page = usize::from(terminal.draw(|frame| draw(frame, &vitals, &history, scroll))?.area.height / 2);
        if event::poll(due.saturating_duration_since(Instant::now()).min(SOON))?
            && let Event::Key(key) = event::read()?
        {
            scroll = match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => break,
                KeyCode::Down | KeyCode::Char('j') => scroll + 1,
                KeyCode::Up | KeyCode::Char('k') => scroll.saturating_sub(1),
                KeyCode::PageDown => scroll + page,
                KeyCode::PageUp => scroll.saturating_sub(page),
                _ => scroll,
            };
        }
        if Instant::now() >= due {
            (vitals, due) = (sampler.sample()?, Instant::now() + interval);
            history.insert(0, vitals.cpu_percent as u64);
            history.truncate(HISTORY);
        }
        scroll = scroll.min(vitals.threads.len().saturating_sub(1));
    }
    Ok(())
}

fn draw(frame: &mut Frame, vitals: &Vitals, history: &[u64], scroll: usize) {
    const MOST_LINES: usize = 6;
    let lists = [("Patches", patches(vitals)), ("Probes", probes(vitals))];
    let lines = lists.iter().map(|(_, lines)| lines.len()).max().unwrap_or(0).clamp(1, MOST_LINES) as u16;
    let heights = [Constraint::Length(2), Constraint::Length(5), Constraint::Length(lines + 2), Constraint::Fill(1)];
    let [top, cpu, changes, threads] = Layout::vertical(heights).areas(frame.area());
    let [title, totals] = heading(vitals);
    frame.render_widget(Paragraph::new(vec![Line::from(title).bold(), totals.into()]), top);

    let peak = history.iter().copied().max().unwrap_or(0).max(1).next_multiple_of(100);
    let graph = Sparkline::default().data(history).max(peak).direction(ratatui::widgets::RenderDirection::RightToLeft);
    frame.render_widget(graph.green().block(Block::bordered().reset().title(format!(" CPU, up to {peak}% "))), cpu);

    let halves: [_; 2] = Layout::horizontal([Constraint::Fill(1); 2]).areas(changes);
    for ((title, lines), area) in lists.into_iter().zip(halves) {
        let block = Block::bordered().title(format!(" {title}: {} ", lines.len()));
        frame.render_widget(Paragraph::new(Vec::from_iter(lines.into_iter().map(Line::from))).block(block), area);
    }

    let rows = vitals.threads.iter().skip(scroll).take(threads.height.into()).map(|thread| Row::new(cells(thread)));
    let widths = [8, 6, 9, 9, 9].map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
    let block = Block::bordered().title(" Threads ").title_bottom(" ↑ ↓ scroll, q ends ");
    frame.render_widget(Table::new(rows, widths).header(Row::new(HEADINGS).bold()).block(block), threads);
}

fn plain(vitals: &Vitals) -> String {
    let mut table = PlainTable::new(HEADINGS);
    vitals.threads.iter().for_each(|thread| table.row(cells(thread).each_ref().map(|cell| cell as _)));
    let patches = patches(vitals).into_iter().map(|line| format!("patch {line}"));
    let probes = probes(vitals).into_iter().map(|line| format!("probe on {line}"));
    format!("{}\n\n{table}\n", Vec::from_iter(heading(vitals).into_iter().chain(patches).chain(probes)).join("\n"))
}

fn heading(Vitals { pid, command, cpu_percent, resident_bytes, virtual_bytes, threads, .. }: &Vitals) -> [String; 2] {
    let [resident, mapped] = [resident_bytes, virtual_bytes].map(|&bytes| bytes as f64 / f64::from(1 << 20));
    let threads = count(threads.len(), "thread");
    [
        format!("process {pid}: {}", Plain(command)),
        format!("{threads}, {cpu_percent:.0}% CPU, {resident:.1} MiB resident, {mapped:.0} MiB mapped"),
    ]
}

fn cells(ThreadVitals { tid, name, state, cpu_percent, user_seconds, system_seconds }: &ThreadVitals) -> [String; 6] {
    let [user, system] = [user_seconds, system_seconds].map(|seconds| format!("{seconds:.1} s"));
    [tid.to_string(), format!("{cpu_percent:.0}%"), user, system, (*state).into(), Plain(name).to_string()]
}

fn patches(vitals: &Vitals) -> Vec<String> {
    let lines = vitals.patches.iter().map(|patch| {
        let state = if patch.state == PatchState::InForce { "" } else { " (being switched)" };
        Plain(format_args!("{}{state}: {}", patch.name, patch.functions.join(", "))).to_string()
    });
    lines.collect()
}

fn probes(vitals: &Vitals) -> Vec<String> {
    vitals.probes.iter().map(ToString::to_string).collect()
}
