// The server's condition: a word in the header and, until it can be used, the reason why not.

import { byId, html, setChildren, setText, withCode } from "./dom.js";
import { duration } from "./format.js";

const PHASES = {
  checking: "Checking the model",
  downloading: "Downloading the weights",
  importing: "Importing PyTorch",
  "self-testing": "Testing the kernels",
  loading: "Loading the weights",
  "warming-up": "Generating a first token",
};
const COMES_BACK = "This page carries on when the server is back.";

export class Stage {
  #height = 0; // of the sun, from 0 to 1

  constructor(tryKey) {
    byId("unlock").addEventListener("submit", async (event) => {
      event.preventDefault();
      setText(byId("key-problem"), "");
      if (await tryKey(byId("key").value)) byId("key").value = "";
      else setText(byId("key-problem"), "The server did not accept that key.");
    });
  }

  show(state) {
    const view = viewOf(state);
    const [word, tone] = conditionOf(state);
    const asksAnew = view === "locked" && byId("unlock").hidden;
    setText(byId("status"), word);
    byId("status").dataset.tone = tone;
    document.title = [word !== "Ready" && word, state.name, "firstlight"].filter(Boolean).join(" · ");

    byId("stage").dataset.view = view;
    byId("stage").hidden = view === "open";
    byId("phases").hidden = view !== "starting";
    byId("diagnosis").hidden = view !== "failed";
    byId("unlock").hidden = view !== "locked";
    const [title, text] = wordsOf(view, state);
    setText(byId("stage-title"), title);
    setChildren(byId("stage-text"), [html("span", {}, withCode(text))]);
    if (view === "starting") setChildren(byId("phases"), phaseRows(state));
    if (view === "failed") setChildren(byId("diagnosis"), diagnosisRows(state.error.message));
    if (asksAnew) byId("key").focus();

    const names = Object.keys(PHASES);
    const height = (names.indexOf(state.phase) + (state.progress ?? 0.5)) / names.length;
    this.#height = view === "starting" ? Math.max(this.#height, height) : 0; // `checking` recurs
    byId("sun").style.setProperty("--height", this.#height);
  }
}

function viewOf({ phase, locked }) {
  if (["failed", "stopping", "gone"].includes(phase)) return phase;
  if (locked) return "locked";
  return phase === "ready" ? "open" : "starting";
}

function conditionOf({ phase, locked, engine }) {
  if (phase === "failed") return ["Failed", "bad"];
  if (phase === "gone") return ["Offline", "off"];
  if (phase === "stopping") return ["Stopping", "off"];
  if (phase !== "ready") return ["Starting", "busy"];
  if (locked) return ["Locked", "off"];
  if (engine.is_sleeping) return ["Asleep", "off"];
  return engine.replicas.some((replica) => replica.is_ready) ? ["Ready", "good"] : ["Restarting", "busy"];
}

function wordsOf(view, { kind, exit_status: exitStatus, elapsed_s: elapsedS }) {
  switch (view) {
    case "starting":
      return ["Starting up", `${Math.floor(elapsedS)} s so far`];
    case "locked":
      return ["This server needs its key", "It is the value of `--api-key`. The page forgets it when you leave."];
    case "failed":
      return ["The server has failed", `Exit status ${exitStatus}${kind ? ` (\`${kind}\`)` : ""}. ${COMES_BACK}`];
    case "stopping":
      return ["The server is shutting down", COMES_BACK];
    case "gone":
      return ["The server does not answer", COMES_BACK];
    default:
      return ["", ""];
  }
}

function phaseRows({ phase: current, progress, phase_seconds: seconds }) {
  const names = Object.keys(PHASES);
  const isPast = (phase) => phase in seconds || names.indexOf(phase) < names.indexOf(current);
  const occurs = (phase) => phase !== "downloading" || phase === current || phase in seconds;
  return names.filter(occurs).map((phase) => {
    const label = html("span", {}, PHASES[phase]);
    if (phase !== current) {
      const took = html("small", {}, phase in seconds && duration(seconds[phase]));
      return html("li", { class: isPast(phase) && "done" }, label, took);
    }
    const isMeasured = progress != null;
    const share = html("small", {}, isMeasured && `${Math.floor(100 * progress)}%`);
    const bar = isMeasured && html("progress", { value: progress, "aria-label": PHASES[phase] });
    return html("li", { "aria-current": "step" }, label, share, bar);
  });
}

/** A message is what is wrong, then lines that start with `note: ` and `hint: `. */
export function diagnosisRows(message) {
  const pieces = ["error", ...message.split(/\n(note|hint): /)];
  return pieces.map((piece, index) =>
    index % 2 ? html("dd", {}, withCode(piece)) : html("dt", { class: piece }, piece),
  );
}
