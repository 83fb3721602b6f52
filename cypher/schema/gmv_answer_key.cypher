// Answer keys are unique. Keys begin with their generation's id, so this also finds all of its answers.
CREATE CONSTRAINT gmv_answer_key IF NOT EXISTS FOR (answer:GmvAnswer) REQUIRE answer.key IS UNIQUE
