// Shows the turns of the chat, and keeps the newest text in view.
// A turn is { question, thought, answer, figures, error, isDone }.

import { element } from "./elements.js";
import { render } from "./markdown.js";

const FIGURES = [
  "model", "first token", "tokens/s", "from drafts", "reused", "cache", "similarity", "stop", "dropped turns",
];
const NEAR_END = 24; // pixels

const log = document.getElementById("log");
const views = new WeakMap();
const changed = new Set();
let isFollowing = true;
let lastTop = 0;

export function add(turn, onRetry) {
  const view = {
    question: element("p", { className: "text user" }, turn.question),
    reply: element("article"),
    thought: element("p", { className: "thought" }),
    answer: element("div", { className: "text" }),
    error: element("span"),
  };
  view.fold = element("details", {}, element("summary", {}, "Thoughts"), view.thought);
  const retry = element("button", { type: "button", onclick: () => onRetry(turn) }, "Retry");
  view.failure = element("p", { className: "failure" }, view.error, retry);
  view.reply.append(view.fold, view.answer, view.failure);
  views.set(turn, view);
  log.append(view.question, view.reply);
  draw(turn);
  scrollToEnd();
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
  view.failure.hidden = !turn.error;
  view.error.textContent = turn.error ?? "";
  if (turn.isDone && !turn.error && !view.reply.querySelector("dl")) {
    const pair = (name) => element("div", {}, element("dt", {}, name), element("dd", {}, turn.figures[name]));
    view.reply.append(element("dl", {}, ...FIGURES.filter((name) => turn.figures[name]).map(pair)));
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
  if (isFollowing) scrollToEnd();
}

log.addEventListener("scroll", noteScroll);
new ResizeObserver(() => isFollowing && scrollToEnd()).observe(log); // as a phone's keyboard opens
