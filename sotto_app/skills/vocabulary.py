"""The fixed words and texts that matching compares requests with."""

_STOP_WORDS = """
a about above after again against all almost already also always am an and another any anyone
anything are aren around as ask asked asking asks at be because been before being below between
both but by can cannot could couldn did didn do does doesn doing don done down during each eg
either else etc even ever every for from further get gets getting give go going got had has have
having he hello help helps her here hers hey hi him his how however i ie if in include includes
including instead into is isn it its itself just kindly let like ll look looking make makes many
may maybe me might more most much must my myself need needs no nor not now of off ok okay on once
one only onto or other our ours out over own per please possible provide provides quite rather re
really same says shall she should skill skills so some someone something such sure tell than thank
thanks that the their them then there these they thing things this those through to too trigger
triggers under until up upon us use used user users uses using ve very via want wants was way we
well were what whatever when whenever where whether which while who whom whose why will with within
without won would yes yet you your yours
"""
STOP_WORDS = frozenset(_STOP_WORDS.split())

# Words that turn up in requests on any subject, so that sharing one proves little.
_COMMON_WORDS = """
able access across action actual add allow answer app apply approach area assist assistance
available back bad base based begin best better big bit bring build call case change check choose
clear close come common complete comprehensive consider content context correct create current day
decide define describe description detail detailed develop different discover easy effective enable
end ensure entire example exist experience explain explore fact fast feel few find first follow
form format free full general generate given good great group handle happen high hour idea identify
important improve info information input interest item keep kind know large last late latest lead
learn least less level life line list little live long lot low main mean minute month move multiple
name new next number offer old open option order output overview part particular people perform
person place plugin point popular prepare present problem process produce program purpose put
question quick read ready real reason receive recent related relevant request require result return
right run say search see select send sentence service set several share short show similar simple
single small specific start state step still suggest support system take talk task team term text
think three time today tool top topic try turn two type understand update value various view week
whole wonder word work world write year
"""
EVERYDAY_WORDS = _COMMON_WORDS.split()

# Frequent words of German, Dutch, French, Spanish, Portuguese, Italian, Swedish, Danish, Polish,
# Turkish and Indonesian that English lacks. Words with accents or in other scripts need no list.
_FOREIGN_WORDS = """
aber auch auf aus bei beim bitte das dass dein dem den der des dich die diese diesem diesen dieser
dieses dir du ein eine einem einen einer es habe ich ist kann kannst kein keine mach mein meine
meinem meinen meiner mich mir mit nach nicht noch oder schreib schreibe sich sie sind uns unser
unsere und vom von warum welche wenn wie wir wird zu zum zur
deze dit een en het ik je maak mijn naar niet schrijf voor waarom wat
au aux avec ce ces cet cette dans de est et il la le les mes moi mon ne nos notre nous par
peux pourquoi pas qu que quel quelle qui sur tu un une vous
al como con cual del el ella escribe esta estas este esto estos hay haz las lo los mi mis para pero
por porque puedes se si su sus una uno
ao da escreva essa esse isso meu minha na nas ou pode uma
che della delle di gli mia mio nel puoi questa questo scrivi sono
att af av denne det ett har hvad hvordan hvorfor ikke inte jag jeg kan med och og skriv som til
czy dla dlaczego jak jest mnie napisz nie tego
bana bir bu ile mu nedir
ada apa bagaimana buat dan dari dengan ini itu saya tidak tolong untuk yang
"""
FOREIGN_WORDS = frozenset(_FOREIGN_WORDS.split())

# Model-written requests that call for no skill. Cosines are taken about their mean.
_REQUESTS = """
Hello, how are you today?
Thanks, that was helpful.
Yes, go on.
No, that is not what I meant. Try again.
Who are you and what can you do?
Tell me a joke.
What do you think about that?
Can you explain it in simpler terms?
Please make it shorter.
Could you give me a few more examples?
I have a question and I hope that you can help me.
I am looking for some information. Can you find it for me?
Can you recommend something good for me?
Please provide a detailed and comprehensive overview of this topic.
What is the capital of Australia?
Who won the war, and in which year did it end?
Why is the sky blue?
Explain how vaccines train the immune system.
What are the main differences between these two things?
What are the advantages and disadvantages of living in a big city?
How would history have changed if the printing press had never been invented?
Is it ever right to tell a lie? Argue both sides.
How does inflation affect ordinary people?
What is 17 times 23?
Solve the equation 3x + 5 = 20 and show your steps.
A train travels 120 miles in two hours. What is its average speed?
Anna is older than Ben, and Ben is older than Carl. Who is the youngest?
Estimate how many piano tuners work in a large city, step by step.
Convert five miles to kilometres.
Write a short poem about autumn.
Write a story that begins with a knock at the door.
Pretend that you are a pirate and describe your day.
Come up with a funny name for my cat.
Write a birthday message for my grandmother.
Write a polite email to say that I will be late.
Suggest a title for the following text.
Rewrite this sentence so that it sounds more formal.
Correct the spelling and grammar in this paragraph.
Summarize the following passage in one sentence.
Translate this phrase into French.
What does this word mean? Give a synonym and use it in a sentence.
Decide whether the given sentence is positive or negative.
Sort the items of this list into categories.
Extract the names and dates from the text below and put them in a table.
Answer the question based on the given paragraph.
Give me a list of ten ideas.
Write a Python function that reverses a string.
Why does my program crash with this error?
Fix the bug in this function.
Rename this variable and tidy up the imports.
How do I install this package on my laptop?
Write a query that counts the rows in a table.
The test fails on my machine but I do not know why.
What does this command do?
Add a search box to the header of the page.
Implement an endpoint that lists a user's orders.
Refactor this class and remove the dead code.
Add tests for the new module.
Run the linter and the tests, then commit and push.
Create a branch and open a pull request.
Show an error message when the field is empty.
Bump the dependencies to their latest versions.
Write a Dockerfile and a CI workflow for this service.
Where in the code is the config file loaded?
Explain what this code does.
Document this function and update the changelog.
Port this script to TypeScript.
Add a column to the model and generate the migration.
Undo your last change.
What time is it?
Set an alarm for seven tomorrow morning.
Remind me to call my mother.
Turn the volume down.
What is on my calendar for Friday?
Add milk to my shopping list.
Book a room and order lunch for the team.
I forgot my password and cannot get into my account.
How much money is in my bank account?
Where is my order?
My car will not start.
What should I cook for dinner?
How do I get a stain out of a shirt?
How can I sleep better and feel less stressed?
I had an argument with a friend. What should I say?
What is a good hobby to take up at the weekend?
How can I get better at managing my time?
What is your favourite film?
"""
ORDINARY_REQUESTS = tuple(_REQUESTS.strip().splitlines())


# Model-written descriptions, each with a request that fits. Their cosines give a model's scale.
CALIBRATION_PAIRS = (
    ("Plan meals and find recipes", "What can I make with eggs and spinach?"),
    ("Review source code for defects", "Look over my pull request"),
    ("Book flights and hotels", "I need to get to Lisbon next week and stay two nights"),
    ("Explain contracts and legal terms", "What does the indemnity clause commit us to?"),
    ("Design a workout programme", "How should I train for my first marathon?"),
    ("Analyse spreadsheets and draw charts", "Plot monthly sales from this CSV"),
    ("Answer customer complaints", "A buyer is angry about a late refund, draft a reply"),
    ("Prepare for job interviews", "What will the hiring manager ask me?"),
    ("Investigate production outages", "The site has been down since the last deploy"),
    ("Advise on saving and investing", "Should I put my bonus in an index fund?"),
    ("Care for garden plants", "The leaves of my tomatoes are turning yellow"),
    ("Write marketing copy", "Give me a slogan for our new running shoe"),
)
