// Shows the turns of the chat, and keeps the newest text in view.
// A turn is { question, options, thought, answer, figures, error, isDone }.

import { codeBlock, element, patch } from "./elements.js";
import { render } from "./markdown.js";

const FIGURES = [
  "model", "first token", "tokens/s", "from drafts", "reused", "cache", "similarity", "stop", "dropped turns",
];
const NEAR_END = 24; // pixels

const log = document.getElementById("log");
const views = new WeakMap();
const changed = new Set();
let isFollowing = true;
let isPressed = false; // then nothing scrolls, or a button would slip from under the pointer
let lastTop = 0;

export function add(turn, actions) {
  const view = {
    question: element("p", { className: "text user" }, turn.question),
    reply: element("article"),
    thought: element("p", { className: "thought" }),
    answer: element("div", { className: "text" }),
    error: element("span"),
    written: element("div", { className: "written", hidden: true }),
    prompt: element("div", { className: "prompt", hidden: true }),
  };
  view.fold = element("details", {}, element("summary", {}, "Thoughts"), view.thought);
  const retry = element("button", { type: "button", onclick: () => actions.retry(turn) }, "Retry");
  view.failure = element("p", { className: "failure" }, view.error, retry);
  view.views = element(
    "p",
    { className: "views" },
    toggle("As written", view.written, () => draw(turn)),
    toggle("Prompt", view.prompt, () => showPrompt(view.prompt, actions.promptOf(turn))),
  );
  view.reply.append(view.fold, view.answer, view.failure, view.views, view.written, view.prompt);
  views.set(turn, view);
  log.append(view.question, view.reply);
  draw(turn);
  scrollToEnd();
}

function toggle(label, panel, onOpen) {
  const button = element("button", { type: "button", ariaExpanded: false }, label);
  button.onclick = () => {
    panel.hidden = !panel.hidden;
    button.ariaExpanded = !panel.hidden;
    if (!panel.hidden) onOpen();
  };
  return button;
}

async function showPrompt(panel, asked) {
  try {
    const { prompt, body, prompt_tokens: tokens, dropped_turns: dropped } = await asked;
    const size = body ? `Sent upstream, about ${tokens} tokens` : `${tokens} tokens`;
    const caption = dropped ? `${size}, dropped turns: ${dropped}` : size;
    panel.replaceChildren(codeBlock(caption, prompt ?? JSON.stringify(body, null, 2)));
  } catch (error) {
    panel.replaceChildren(element("p", { className: "failure" }, error.message));
  }
}

export function remove(turn) {
  views.get(turn)?.question.remove();
  views.get(turn)?.reply.remove();
}

// A stream is drawn at most once a frame, and its end at once.
export function update(turn) {
  if (turn.isDone) return keepingEndInView(() => draw(turn));
  if (!changed.size) {
    requestAnimationFrame(() => {
      keepingEndInView(() => changed.forEach(draw));
      changed.clear();
    });
  }
  changed.add(turn);
}

function draw(turn) {
  const view = views.get(turn);
  view.reply.ariaBusy = !turn.isDone;
  view.fold.hidden = !turn.thought;
  view.thought.textContent = turn.thought;
  render(view.answer, turn.answer);
  if (!view.written.hidden) patch(view.written, element("div", {}, codeBlock("", turn.answer)));
  view.views.hidden = !turn.isDone;
  view.failure.hidden = !turn.error;
  view.error.textContent = turn.error ?? "";
  if (turn.isDone && !turn.error && !view.reply.querySelector("dl")) {
    const pair = (name) => element("div", {}, element("dt", {}, name), element("dd", {}, turn.figures[name]));
    view.views.before(element("dl", {}, ...FIGURES.filter((name) => turn.figures[name]).map(pair)));
  }
}

// Only the reader scrolls up, so that is what ends the following, however fast the text grows.
function noteScroll() {
  const distance = log.scrollHeight - log.scrollTop - log.clientHeight;
  if (log.scrollTop < lastTop && distance > 1) isFollowing = false;
  else if (log.scrollTop > lastTop && distance < NEAR_END) isFollowing = true;
  lastTop = log.scrollTop;
}

function scrollToEnd() {
  isFollowing = true;
  log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

function keepingEndInView(change) {
  noteScroll();
  change();
  if (isFollowing && !isPressed) scrollToEnd();
}

log.addEventListener("scroll", noteScroll);
log.addEventListener("pointerdown", () => (isPressed = true));
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (isPressed = false));
new ResizeObserver(() => isFollowing && scrollToEnd()).observe(log); // as a phone's keyboard opens
